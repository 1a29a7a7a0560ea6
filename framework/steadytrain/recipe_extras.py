"""What a recipe's optional methods return, and the methods that few recipes override."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import soundfile
from PIL.Image import Image
from torch import Tensor, nn

from steadytrain.batching.dataset import Dataset, SplitName
from steadytrain.batching.problems import Inspection
from steadytrain.errors import InputError
from steadytrain.pretrained.model_files import ModelFiles

# What each method lets a model do, and the command that calls it.
_VERBS = {
    "transcribe": ("transcribe", "transcribe", "AUDIO"),
    "sample": ("sample classes", "sample", "--out", "samples"),
    "generate": ("take a prompt", "sample", "--prompt", "TEXT", "--out", "samples"),
    "speak": ("speak a text", "sample", "--text", "TEXT", "--out", "samples"),
}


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
    is_empty: bool = False
    """True if the model has produced nothing. Such a step or run is never the best."""


@dataclass
class Pretrained:
    """Weights to start from. Those that fit the model by name and shape are loaded."""

    source: str
    tensors: Mapping[str, Tensor]
    row_labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The token or class of each row, by tensor, as `Recipe.row_labels` gives them."""


@dataclass(frozen=True)
class FrozenBase:
    """A pretrained model whose frozen weights are not stored with those that train."""

    name: str
    fingerprint: str
    """Text that changes when the weights do, such as from `steadytrain.pretrained.fingerprint`."""


@dataclass
class Signature:
    """How a model, or one of its submodules, is called. `steadytrain export` traces it."""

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

    @property
    def suffix(self) -> str:
        return ".wav"

    def save(self, path: Path | str) -> None:
        """As a 16-bit WAV file."""
        with Path(path).open("wb") as file:
            soundfile.write(file, self.samples, self.sample_rate, "PCM_16", format="WAV")


class Media(NamedTuple):
    """An encoded file of any type, such as a video, for `generate` or `sample` to yield."""

    data: bytes
    suffix: str
    """With its dot, such as ".gif"."""

    def save(self, path: Path | str) -> None:
        Path(path).write_bytes(self.data)


Output = Image | Speech | Media


class RecipeExtras:
    """Every `Recipe` has these. docs/guides/advanced_recipes.md has an example of each."""

    config: Any

    charts: ClassVar[Mapping[str, str | None]] = {}
    """A chart's title in the report, by metric, such as "train/accuracy". Validation metrics are
    charted without a title here, and None hides one."""
    export_reads_base: ClassVar[bool] = False
    """Set it if `export_as` reads the `frozen_base`, which is then checked first."""

    def score_by_chance(self, scores: Scores) -> float | None:
        """Return the monitored score that a model has to beat to show that it uses its input."""
        return None

    def lr_after_collapse(self, lr: float) -> float:
        """Return the peak learning rate to try, for a model that ignores its input at `lr`."""
        return lr / 3

    def score_model(
        self, model: nn.Module, dataset: Dataset, indices: np.ndarray
    ) -> dict[str, float]:
        """Return metrics that need the model again, such as a distance between its samples and
        the data. Only one process computes them."""
        return {}

    def try_preview(self, model: nn.Module, stem: Path) -> None:
        """Use the memory of a preview, before training. Override it if less work needs as much."""
        self.preview(model, stem)  # type: ignore[attr-defined]

    def inspect(self, split: SplitName) -> Inspection | None:
        """Describe a split for `steadytrain check`. Override it to list each problem."""
        dataset = self.dataset(split)  # type: ignore[attr-defined]
        return None if dataset is None else Inspection(len(dataset))

    def inherit_from_run(self, config: Mapping[str, Any], assets: Mapping[str, Any]) -> None:
        """Receive the config and assets of `run.init_from`, before a new run reads any data."""

    @classmethod
    def overrides_for_pretrained(cls, files: ModelFiles) -> list[str]:
        """Internal. Return the overrides with which a shipped recipe runs this hub checkpoint."""
        return []

    def row_labels(self) -> dict[str, list[str]]:
        """Name the token or class of each row, by tensor. A warm start matches rows by name."""
        return {}

    def similar_labels(self, label: str) -> Sequence[str]:
        """List the labels whose row a new label may start from. Otherwise it gets their mean."""
        return ()

    def sample(
        self, model: nn.Module, per_class: int, classes: Sequence[str] = ()
    ) -> Iterator[tuple[str, Output]]:
        """Yield outputs with their class, for `steadytrain sample`. No classes means all."""
        raise self.cannot("sample")

    def speak(self, model: nn.Module, text: str) -> Speech:
        """Say a text, for `steadytrain sample --text`."""
        raise self.cannot("speak")

    def prepare_export(self, config: dict[str, Any], assets: dict[str, Any]) -> None:
        """Remove what inference does not need, such as training text, from these two copies."""

    def export_files(self, out: Path) -> None:
        """Write what an export needs beside its weights."""

    def next_command(self, run: str) -> list[str]:
        """Return the arguments of the command to suggest when the run ends."""
        for verb, (_, command, *arguments) in _VERBS.items():
            if self.has(verb):
                return [command, run, *arguments]
        return ["eval", run]

    def has(self, method: str) -> bool:
        """Internal. Whether the recipe defines an optional method."""
        definer = next(kind for kind in type(self).mro() if method in vars(kind))
        return definer.__module__ not in (__name__, "steadytrain.recipe")

    def cannot(self, verb: str) -> InputError:
        """Internal. The error for a verb that the recipe lacks."""
        command = shlex.join(["steadytrain", *self.next_command("RUN")])
        name = self.config.recipe.name
        return InputError(f"recipe={name} does not {_VERBS[verb][0]}. Try: {command}")
