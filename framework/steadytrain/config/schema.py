"""The whole config. A recipe subclasses `Config` to type its model, data and own sections."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from steadytrain.config.section import AbsolutePath, Section
from steadytrain.doctor.config import DoctorConfig
from steadytrain.stability.flags import Stability
from steadytrain.stability.loss_scale import LossScaleConfig
from steadytrain.stability.precision import Precision
from steadytrain.training.checkpoints import CheckpointConfig
from steadytrain.training.ema import EmaConfig
from steadytrain.training.optimizers import AdamWConfig, OptimizerConfig
from steadytrain.training.schedule import ScheduleConfig

Corpora = AbsolutePath | Annotated[list[AbsolutePath], Field(min_length=1)] | None


class RecipeChoice(Section):
    name: str = Field(pattern=r"^[\w-]+$")
    target: str = Field(alias="_target_")
    """The dotted path of a `Recipe` subclass."""


class RunConfig(Section):
    dir: AbsolutePath | None = None
    """Null: a new folder under runs/. A folder that holds a run resumes it."""
    init_from: AbsolutePath | None = None
    """A run, checkpoint or export whose weights a new run starts from."""
    accept_data_change: bool = Field(False, exclude=True)
    """Resume though `data.*` differs, as after moving a corpus. It holds for this launch only."""


class TrainerConfig(Section):
    max_steps: PositiveInt | None = None
    """Drives the schedule. A skipped step counts."""
    max_minutes: PositiveFloat | None = None
    """Drives the schedule if `max_steps` is null, and otherwise only stops the run."""
    precision: Precision = "fp32"
    tf32: bool = False
    """On CUDA, let fp32 matrix products round their operands to TF32's 10-bit mantissa."""
    device: str = "auto"
    accumulate: PositiveInt = 1
    """Split each batch into this many micro-batches, to save memory."""
    log_every: PositiveInt = 50
    validate_every: PositiveInt = 500
    loss_scale: LossScaleConfig = LossScaleConfig()
    compile: bool = False
    """Run each block through `torch.compile`."""
    activation_checkpointing: bool = False
    """Compute each block again in backward, to save memory."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """Under torchrun: whether each process holds the whole training state, or a shard."""
    find_unused_parameters: bool = False
    """DDP needs this if a step can leave a parameter without a gradient."""
    timeout_minutes: PositiveFloat = 30.0
    """How long processes wait for each other. A diagnosis gets half of it."""

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", device):
            raise ValueError("write auto, cpu, cuda or cuda:N")
        return device

    @model_validator(mode="after")
    def _has_an_end(self) -> Self:
        if self.max_steps is None and self.max_minutes is None:
            raise ValueError("set trainer.max_steps or trainer.max_minutes")
        return self


class DataConfig(Section):
    train: Corpora = None
    """A file or folder, or a list of them. The format is detected."""
    valid: Corpora = None
    """Null: a share of the training data is held out."""
    test: Corpora = None
    root: AbsolutePath | None = None
    """A corpus that brings its own splits or, beside `train`, where its relative paths start."""
    old_prefix: str | None = None
    """In a listing's paths, this start is replaced by `new_prefix`."""
    new_prefix: AbsolutePath | None = None
    skip_bad_samples: bool = False
    """Leave out and name the samples that start-up finds missing or bad, rather than refuse."""
    valid_share: float = Field(0.05, gt=0, lt=1)
    split_seed: NonNegativeInt = 0
    """Picks the held-out share. It is apart from `seed`, so that seeds share a validation set."""
    workers: NonNegativeInt = 0
    """Processes that prepare batches. Their number does not change the batches."""
    cache_mb: NonNegativeFloat = 512.0
    """Decoded training samples to keep in memory, in each loading process."""
    max_unreadable: NonNegativeInt = 100
    """Samples that may turn out unreadable, and be left out, before the run stops."""


class WandbConfig(Section):
    project: str | None = None
    """Naming one turns Weights & Biases on."""
    entity: str | None = None
    name: str | None = None
    """Null: the name of the run folder."""
    mode: Literal["online", "offline"] | None = None
    """Null: as WANDB_MODE says, and otherwise online."""


class Config(Section):
    fixed_by_weights: ClassVar[tuple[str, ...]] = ("recipe", "model")
    """Keys that a trained model depends on, and that resuming or evaluating cannot change."""

    format_version: Literal[1] = 1
    recipe: RecipeChoice
    seed: int = Field(0, ge=0, lt=2**63)
    run: RunConfig = RunConfig()
    trainer: TrainerConfig
    data: DataConfig = DataConfig()
    optim: SerializeAsAny[OptimizerConfig] = AdamWConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    ema: EmaConfig = EmaConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    stability: Stability = Stability()
    doctor: DoctorConfig = DoctorConfig()
    wandb: WandbConfig = WandbConfig()
    hooks: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    """By a name of your choice: `_target_`, a `Hook` subclass, and its arguments."""

    def to_values(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
