"""What a recipe provides. It cannot override the step, so every recipe gets every guard."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
import soundfile
from PIL.Image import Image
from torch import Tensor, nn

from steadytrain.batching.dataset import Batch, Dataset, SplitName
from steadytrain.batching.problems import Inspection
from steadytrain.config.section import import_class
from steadytrain.config.validation import validate
from steadytrain.data.audio.recording import Recording
from steadytrain.pretrained import ModelFiles
from steadytrain.schema import Config, RecipeChoice

ConfigT = TypeVar("ConfigT", bound=Config)


@dataclass
class Losses:
    values: Tensor
    """One loss for each sample. A step's loss is their sum over the sum of the batch's weights."""
    zeroed: Tensor | None = None
    """True for samples to leave out of both sums. They are counted and named."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """More values for each sample, logged as means."""
    records: list[dict[str, Any]] = field(default_factory=list)
    """Outside training, in place of those of `Recipe.decode_records`."""
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """By sample, for `Recipe.decode_records`, so that it need not run the model again."""


@dataclass
class Scores:
    metrics: dict[str, float] = field(default_factory=dict)
    examples: list[str] = field(default_factory=list)
    """Lines for people, shown when the run ends."""
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """95% confidence intervals, for some of the metrics."""
    records: list[dict[str, Any]] = field(default_factory=list)
    """JSON values to store for each sample. The report lists the worst of those that have a
    `reference`, a `hypothesis`, and counts of `errors` and `words`."""
    notes: dict[str, str] = field(default_factory=dict)
    """How the metrics were computed, such as a normalisation's name. Shown beside them."""


@dataclass
class Pretrained:
    """Weights to start from. Those that fit the model by name and shape are loaded."""

    source: str
    tensors: Mapping[str, Tensor]
    row_labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """As from `Recipe.row_labels`."""


@dataclass(frozen=True)
class FrozenBase:
    """A pretrained model whose frozen weights are not stored with those that train."""

    name: str
    fingerprint: str
    """Text that changes when the weights do, such as from `steadytrain.pretrained.fingerprint`."""


@dataclass
class Signature:
    """How a model is called, for `steadytrain export`."""

    examples: list[dict[str, Tensor]]
    """Arguments by name, in order. The first set is traced, and the others check the result."""
    dynamic: dict[str, dict[int, str]]
    """By argument, the dimensions that may vary, with their names."""
    outputs: list[str]


class Word(NamedTuple):
    """Times are in seconds."""

    text: str
    start: float
    end: float


class Speech(NamedTuple):
    """One channel, as floats from -1 to 1."""

    samples: np.ndarray
    sample_rate: int

    def save(self, path: Path | str) -> None:
        """As a 16-bit WAV file."""
        with Path(path).open("wb") as file:
            soundfile.write(file, self.samples, self.sample_rate, "PCM_16", format="WAV")


class Recipe(ABC, Generic[ConfigT]):
    """Subclass it, and write `dataset`, `build_model` and `losses`. The rest is optional."""

    config_type: ClassVar[type[Config]] = Config
    monitor: str = "loss"
    """The validation metric that picks the best checkpoint."""
    higher_is_better: bool = False
    charts: ClassVar[Mapping[str, str | None]] = {}
    """For the report: a chart's title by metric, such as "train/accuracy". Validation metrics are
    charted without this, and None hides one."""
    export_formats: ClassVar[Sequence[str]] = ()
    """Other programs' formats that `export_as` writes."""
    export_reads_base: ClassVar[bool] = False
    """Whether `export_as` reads the `frozen_base`, which then has to be unchanged."""

    def __init__(self, config: ConfigT, assets: Mapping[str, Any] | None = None) -> None:
        self.config = config
        self.assets = dict(assets or {})
        """JSON values that are stored with the weights: a vocabulary, class names."""
        self.home: Path | None = None
        """For a stored model, its folder, which may hold what `export_files` wrote."""

    @abstractmethod
    def dataset(self, split: SplitName) -> Dataset | None:
        """A split's data, if there is any. A new run asks for "train" first: fill `assets` then."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Build from `config` and `assets` alone, and hand the blocks `config.stability`."""

    @abstractmethod
    def losses(self, model: nn.Module, batch: Batch) -> Losses:
        """Runs under autocast. Apart from dropout, it draws no random numbers."""

    def decode_records(
        self, model: nn.Module, batch: Batch, outputs: Mapping[str, Tensor]
    ) -> list[dict[str, Any]]:
        """In evaluation: for each sample, what `score` needs. `outputs` are those of `losses`."""
        return []

    def inherit_from_run(self, config: Mapping[str, Any], assets: Mapping[str, Any]) -> None:
        """A new run is given those of `run.init_from` before it reads any data."""

    @classmethod
    def overrides_for_pretrained(cls, files: ModelFiles) -> list[str]:
        """Internal. Those that make a shipped recipe run this checkpoint, if it can."""
        return []

    def pretrained(self) -> Pretrained | None:
        """What a new run starts from. A resumed run and a stored model do not ask."""
        return None

    def frozen_base(self) -> FrozenBase | None:
        """Name one if `build_model` reads every frozen parameter from it.

        Checkpoints, incidents and exports then leave those out, and load only onto that base.
        """
        return None

    def row_labels(self) -> dict[str, list[str]]:
        """By tensor, the token or class of each row, so that rows follow them to another model."""
        return {}

    def signature(self) -> Signature | None:
        """Needed to export to ONNX or in fp16."""
        return None

    def prepare_export(self, config: dict[str, Any], assets: dict[str, Any]) -> None:
        """Remove from these copies what inference does not need, such as training text."""

    def export_files(self, out: Path) -> None:
        """Write what an export needs beside its weights."""

    def export_as(self, file_format: str, tensors: Mapping[str, Tensor], out: Path) -> None:
        """Write the stored tensors in one of `export_formats`."""
        raise NotImplementedError

    def inspect(self, split: SplitName) -> Inspection | None:
        """For `steadytrain check`. Override it to list each problem, not only the first."""
        dataset = self.dataset(split)
        return None if dataset is None else Inspection(len(dataset))

    def score(self, records: list[dict[str, Any]]) -> Scores:
        """Metrics beyond the loss, from the records of a whole split."""
        return Scores()

    def score_by_chance(self, scores: Scores) -> float | None:
        """The monitored score that a model has to beat to show that it uses its input."""
        return None

    def score_model(
        self, model: nn.Module, dataset: Dataset, indices: np.ndarray
    ) -> dict[str, float]:
        """Metrics that need the model again, such as of its samples. One process computes them."""
        return {}

    def preview(self, model: nn.Module, stem: Path) -> Path | None:
        """At each validation, write `stem` with the suffix .png or .wav, and return that path."""
        return None

    def try_preview(self, model: nn.Module, stem: Path) -> None:
        """Before training, so that memory runs out now. Override it if less work needs as much."""
        self.preview(model, stem)

    def next_command(self, run: str) -> list[str]:
        """The arguments of the command to suggest when the run ends."""
        return ["eval", run]


@runtime_checkable
class Transcriber(Protocol):
    """A recipe with this method works with `steadytrain transcribe`."""

    def transcribe(self, model: nn.Module, audio: Recording) -> Iterator[Word]: ...


@runtime_checkable
class Sampler(Protocol):
    """A recipe with this method works with `steadytrain sample`. No classes means all."""

    def sample(
        self, model: nn.Module, per_class: int, classes: Sequence[str] = ()
    ) -> Iterator[tuple[str, Image]]: ...


@runtime_checkable
class PromptSampler(Protocol):
    """A recipe with this method works with `steadytrain sample --prompt`.

    It yields each image with its prompt. No prompts means those of the config.
    """

    def generate(self, model: nn.Module, prompts: Sequence[str]) -> Iterator[tuple[str, Image]]: ...


@runtime_checkable
class Speaker(Protocol):
    """A recipe with this method works with `steadytrain sample --text`."""

    def speak(self, model: nn.Module, text: str) -> Speech: ...


def recipe_class(values: Mapping[str, Any]) -> type[Recipe[Any]]:
    """Imports the recipe that plain config values name."""
    choice = validate(RecipeChoice, values.get("recipe") or {}, "recipe")
    return import_class(choice.target, Recipe)  # type: ignore[type-abstract]


def load_recipe(values: Mapping[str, Any], assets: Mapping[str, Any] | None = None) -> Recipe[Any]:
    """The recipe that plain config values name, with the values checked against its schema."""
    recipe_type = recipe_class(values)
    return recipe_type(validate(recipe_type.config_type, values), assets)
