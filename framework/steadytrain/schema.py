"""The whole config. A recipe subclasses `Config` to type its model, data and own sections."""

import math
import re
from collections.abc import Mapping
from copy import deepcopy
from functools import reduce
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from steadytrain._util.outputs import paths_in
from steadytrain.batching.config import DataConfig
from steadytrain.config import secrets
from steadytrain.config.changes import flatten
from steadytrain.config.overrides import section_of
from steadytrain.config.section import Section
from steadytrain.config.validation import key_of
from steadytrain.distributed.device import (
    ParallelConfig,
    best_precision,
    best_workers,
    pick_device,
    rough_speed,
)
from steadytrain.distributed.ranks import ALONE, Ranks
from steadytrain.doctor.budget import DoctorConfig
from steadytrain.fields import AbsolutePath, Share
from steadytrain.optim.optimizers import AdamWConfig, OptimizerConfig
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import LossScaleConfig


class RecipeChoice(Section):
    name: str = Field(pattern=r"^[\w-]+$")
    """Names new run folders, and binds a run to its recipe."""
    target: str = Field(alias="_target_")
    """The dotted path of a `Recipe` subclass."""


class RunConfig(Section):
    dir: AbsolutePath | None = None
    """The run's folder. If it already holds a run, that run resumes. Null: a new folder under
    runs/."""
    init_from: AbsolutePath | None = None
    """A run, checkpoint or export whose weights a new run starts from. It also takes over the
    keys that those weights depend on, unless you override them."""
    accept_data_change: bool = Field(False, exclude=True)
    """Resume though `data.*` or a frozen helper differs, as after moving a corpus. It holds for
    this launch only."""
    force: bool = Field(False, exclude=True)
    """As `--force`: let a new run replace files in `run.dir` that are not its own."""
    trust_code: bool = Field(False, exclude=True)
    """Import code that a stored config names, even if it lies inside the folder being opened."""
    from_environment: dict[str, str] = Field(default_factory=dict, exclude=True)
    """Set for you: the keys whose text came from the environment, and is stored as a reference."""


class EarlyStoppingConfig(Section):
    patience: PositiveInt | None = None
    """Stop after this many validations in a row without a better monitored metric. The final
    weights are the best checkpoint's. Null: never stop early."""
    min_delta: NonNegativeFloat = 0.0
    """The metric has to improve by more than this."""


class TrainerConfig(ParallelConfig):
    max_steps: PositiveInt | None = None
    """The run ends after this many steps, including skipped ones. The learning rate schedule
    follows this limit."""
    max_epochs: PositiveFloat | None = None
    """The run ends after this many epochs. The schedule follows this limit if `max_steps` is
    null."""
    max_minutes: PositiveFloat | None = None
    """The run ends after this many minutes. The schedule follows this limit if the other two are
    null. Minutes add up over resumes, and leave out start-up and the final evaluation."""
    accumulate: PositiveInt = 1
    """Gradient accumulation: split each batch into this many micro-batches, to save memory. Except
    for dropout, the loss and gradient stay the same. For a larger batch, raise the batch size."""
    log_every: PositiveInt = 50
    """Steps between rows of metrics. The last step has one too."""
    validate_every: PositiveInt = 500
    """Steps between validations. The last step has one too."""
    decode_every: PositiveInt | None = None
    """Steps between the validations that also decode, such as transcripts. Other validations give
    only the loss, and cannot give the best checkpoint. The last step always decodes. Null: every
    validation decodes."""
    decode_samples: PositiveInt | None = None
    """The most validation samples to decode during training. They are always the same samples, and
    `valid/decoded_samples` shows when the limit applies. Test data and `eval` have no limit."""
    early_stopping: EarlyStoppingConfig = EarlyStoppingConfig()
    loss_scale: LossScaleConfig = LossScaleConfig()

    @model_validator(mode="after")
    def _has_an_end(self) -> Self:
        if not (self.max_steps or self.max_epochs or self.max_minutes):
            raise ValueError("set trainer.max_steps or trainer.max_minutes or trainer.max_epochs")
        return self

    def data_until_limit(self, per_step: float, per_epoch: float, per_second: float) -> float:
        """How much data the run trains on, with repeats, in the unit of the arguments."""
        limits = self.max_steps, self.max_epochs, self.max_minutes
        rates = per_step, per_epoch, 60 * per_second
        return min(limit * rate for limit, rate in zip(limits, rates, strict=True) if limit)


class CheckpointConfig(Section):
    every_steps: PositiveInt = 500
    """Steps between checkpoints."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints to keep, beside the best one and the one that a rollback
    would need."""
    keep_previewed: bool | None = None
    """Also keep the checkpoint of each preview, to choose from by eye. Null: keep them if they hold
    only adapters."""
    average_best: PositiveInt | None = None
    """The final weights are the mean of this many best checkpoints. Null: the last step's."""


class EmaConfig(Section):
    decay: Share | None = None
    """The decay of an fp32 EMA of the weights, which validation and inference use. Update n uses
    at most n / (n + 9). Null turns the EMA off."""


class ScheduleConfig(Section):
    warmup: Share = 0.05
    """The fraction of the run (in steps, epochs or minutes) spent on learning rate warm-up."""
    warmup_steps: NonNegativeInt | None = None
    """The warm-up as a number of steps, which overrides `warmup`."""
    decay: Literal["cosine", "linear"] = "cosine"
    """How the learning rate decays after the warm-up."""
    final: float = Field(0.0, ge=0, le=1)
    """The final learning rate, as a fraction of `optim.lr`. 1 keeps it constant."""

    @field_validator("warmup", mode="before")
    @classmethod
    def _not_steps(cls, value: Any) -> Any:
        if type(value) in (int, float) and 1 <= value < math.inf:
            raise ValueError(
                f"it is a fraction of the run, under 1. Write schedule.warmup_steps={value:.0f}"
            )
        return value

    @field_validator("warmup_steps", mode="before")
    @classmethod
    def _not_a_share(cls, value: Any) -> Any:
        if type(value) is float and 0 < value < 1:
            raise ValueError(f"for a fraction of the run, write schedule.warmup={value}")
        return value

    @field_validator("decay", mode="before")
    @classmethod
    def _not_constant(cls, value: Any) -> Any:
        if re.match(r"const|no(ne)?$|false$|off$|flat$|fixed$", str(value), re.IGNORECASE):
            raise ValueError("for a constant learning rate, write schedule.final=1")
        return value


class WandbConfig(Section):
    project: str | None = None
    """The Weights & Biases project. Setting it turns the mirror on."""
    entity: str | None = None
    """The team or user. Null: your login's."""
    name: str | None = None
    """The run's name there. Null: the name of the run folder."""
    mode: Literal["online", "offline"] | None = None
    """Whether to upload. Null: follow WANDB_MODE, or else `online`."""


class Config(Section):
    fixed_by_weights: ClassVar[tuple[str, ...]] = ("recipe.name", "model")
    """Keys that a trained model depends on, and that resuming or evaluating cannot change."""
    free_at_inference: ClassVar[tuple[str, ...]] = ()
    """The fixed keys that `eval`, `load` and the like may change after all."""
    advice_at_inference: ClassVar[Mapping[str, str]] = {}
    """By fixed key or section, advice for a user who changes that key in `eval` or `load`."""
    changes_scores: ClassVar[tuple[str, ...]] = ()
    """Keys after whose change the earlier validation scores no longer compete for best."""
    chosen_by_recipe: ClassVar[tuple[str, ...]] = ()
    """Keys that a new run fills in if they are `auto` or absent. A resumed run keeps its values."""
    memory_remedies: ClassVar[Mapping[str, str]] = {}
    """What to set when memory runs out in a "step" or a "preview", for the error's message."""

    not_exported: ClassVar[tuple[str, ...]] = ("hooks", "wandb", "data.weights", "data.old_prefix")
    """Keys that only training needs, and that may be private. Nor does an export have the paths
    under `data`."""

    format_version: Literal[1] = 1
    """The format version of the stored config."""
    recipe: RecipeChoice
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed of the initial weights, the data order, augmentation, noise and dropout."""
    run: RunConfig = RunConfig()
    trainer: TrainerConfig
    data: DataConfig = DataConfig()
    optim: SerializeAsAny[OptimizerConfig] = AdamWConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    ema: EmaConfig = EmaConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    stability: Stability = Field(default_factory=dict, validate_default=True)  # type: ignore[arg-type]
    doctor: DoctorConfig = DoctorConfig()
    wandb: WandbConfig = WandbConfig()
    hooks: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    """Callbacks, each under a name of your choice. Give `_target_`, a `Hook` subclass, and its
    arguments."""

    _open: set[str] = PrivateAttr(default_factory=set)
    _speed: float | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _leave_open(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """A key that the recipe chooses needs no `auto` in its type. It waits at its default."""
        try:
            return handler(values)
        except ValidationError as error:
            refused = {key_of(each) for each in error.errors() if each["input"] == "auto"}
            if not (isinstance(values, Mapping) and (keys := refused & {*cls.chosen_by_recipe})):
                raise
        rest = deepcopy(dict(values))
        for key in keys:
            del section_of(rest, key)[key.rpartition(".")[2]]
        config = handler(rest)
        config._open = keys
        return config

    @field_validator("optim", mode="before")
    @classmethod
    def _adamw_unless_named(cls, values: Any) -> Any:
        return {"_target_": AdamWConfig().target} | values if isinstance(values, dict) else values

    @field_validator("stability", mode="before")
    @classmethod
    def _with_trainers_limits(cls, values: Any, info: ValidationInfo) -> Any:
        """A bare `Stability` has none, since another loop's optimizer and data are unknown."""
        if not isinstance(values, dict):
            return values
        values = {"clip_norm": "auto", "spike_factor": 10.0} | values
        if values["clip_norm"] == "auto":
            values["clip_norm"] = 1.0 if isinstance(info.data.get("optim"), AdamWConfig) else None
        return values

    @model_validator(mode="after")
    def _hide_only_free_text(self) -> Self:
        """The shipped models take no secret, and have to load where the variable is not set."""
        if hidden := self.run.from_environment:
            fixed = tuple(f"{key}." for key in self.fixed_by_weights)
            keys = secrets.free_text_keys(self)
            free = tuple(
                f"{k}." for k, is_ours in keys if not (is_ours and f"{k}.".startswith(fixed))
            )
            kept = (k for k in hidden if f"{k}.".startswith(free) and not k.endswith("._target_"))
            self.run.from_environment = {key: hidden[key] for key in kept}
        return self

    def fixed_on_resume(self) -> tuple[str, ...]:
        return self.fixed_by_weights

    def is_open(self, key: str) -> bool:
        """Whether a dotted key is still `auto`."""
        holder, name = self._place(key)
        return key in self._open or getattr(holder, name, None) == "auto"

    def choose(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Set those of the dotted keys that are `auto`, and return them."""
        chosen = {key: value for key, value in values.items() if self.is_open(key)}
        for key, value in chosen.items():  # unchecked at first, as one may have to fit another
            holder, name = self._place(key)
            vars(holder)[name] = value
        for key, value in chosen.items():
            setattr(*self._place(key), value)
        self._open -= chosen.keys()
        return chosen

    def keep_choices(self, stored: Mapping[str, Any]) -> None:
        """Internal. For a run that goes on: what it chose at the start fills the open keys."""
        earlier = {key: value for key, value in flatten(stored) if value != "null"}
        for key in filter(earlier.__contains__, self.chosen_by_recipe):
            holder, name = self._place(key)
            values = holder if isinstance(holder, dict) else vars(holder)
            if key in self._open or values.get(name) in (None, "auto"):
                values[name] = earlier[key]
        self.close_choices()  # a key that is newer than the run keeps its default

    def close_choices(self) -> None:
        """Internal. Each key that is still open takes its default."""
        self._open.clear()

    @property
    def machine_speed(self) -> float:
        """A rough figure for all ranks together, in CPU cores with bf16 units. It is not timed, so
        the same machine always gives the same choices."""
        return self._speed or rough_speed(pick_device(self.trainer), self.trainer.precision)

    def _place(self, key: str) -> tuple[Any, str]:
        *path, name = key.split(".")
        return reduce(getattr, path, self), name

    def resolve_auto(self, ranks: Ranks = ALONE) -> None:
        """Internal. Replaces each `auto` precision or count with what all the ranks can do."""
        if self._open:
            own = rough_speed(pick_device(self.trainer), self.trainer.precision)
            self._speed = min(ranks.gather(own)) * ranks.size
        if "auto" not in (self.trainer.precision, self.data.workers):
            return
        device = pick_device(self.trainer)
        precisions, workers = zip(
            *ranks.gather([best_precision(device), best_workers(device)]), strict=True
        )
        if self.trainer.precision == "auto":
            self.trainer.precision = next(p for p in ("fp32", "fp16", "bf16") if p in precisions)
        if self.data.workers == "auto":
            self.data.workers = min(workers)

    def input_paths(self) -> list[Path]:
        values = self.model_dump()
        del values["run"]["dir"]
        return list(paths_in(values))

    def to_values(self) -> dict[str, Any]:
        """To store or show. Text from the environment is replaced by its `${oc.env:NAME}`."""
        values = self.model_dump(mode="json")
        for key in self._open:
            section_of(values, key)[key.rpartition(".")[2]] = "auto"
        if hidden := self.run.from_environment:
            values = secrets.map_leaves(hidden.get, values)
            values["run"][secrets.KEY] = dict(hidden)
        return values

    def without_secrets(self, text: str) -> str:
        """Internal. For a message that goes to a file."""
        return secrets.without_secrets(text, self.run.from_environment)
