"""What a recipe provides. It cannot override the step, so every recipe gets every guard."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn

from steadytrain.batching.dataset import Batch, Dataset, SplitName
from steadytrain.config.section import import_class
from steadytrain.config.validation import validate
from steadytrain.data.audio.reading import Recording
from steadytrain.recipe_extras import (
    FrozenBase,
    Output,
    Pretrained,
    RecipeExtras,
    Scores,
    Signature,
    Word,
)
from steadytrain.schema import Config, RecipeChoice

ConfigT = TypeVar("ConfigT", bound=Config)


@dataclass
class Losses:
    """What `Recipe.losses` returns. Each tensor and list has one row for each sample."""

    values: Tensor
    """The losses. A step's loss is their sum, divided by the sum of the batch's weights."""
    zeroed: Tensor | None = None
    """True for samples to leave out of both sums. The trainer counts and names them."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """More values, which are logged as means."""
    records: list[dict[str, Any]] = field(default_factory=list)
    """Records for `Recipe.score` that cost nothing to make. Slow ones go in `decode_records`."""
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """Tensors for `Recipe.decode_records`, so that it need not run the model again."""


class Recipe(RecipeExtras, ABC, Generic[ConfigT]):
    """Subclass it, and write `dataset`, `build_model` and `losses`. The rest is optional."""

    config_type: ClassVar[type[Config]] = Config
    monitor: str = "loss"
    """The validation metric that picks the best checkpoint."""
    higher_is_better: bool = False
    export_formats: ClassVar[Sequence[str]] = ()
    """The formats of other programs that `export_as` writes."""

    def __init__(self, config: ConfigT, assets: Mapping[str, Any] | None = None) -> None:
        self.config: ConfigT = config
        self.assets = dict(assets or {})
        """JSON values that are stored with the weights, such as a vocabulary or class names."""
        self.loaded_from: Path | None = None
        """The folder of the stored model that is in use. None in a training run."""

    # Required

    @abstractmethod
    def dataset(self, split: SplitName) -> Dataset | None:
        """Return a split's data, or None. A new run asks for "train" first, so fill `assets`
        then."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Build the model from `config` and `assets` alone, so that it loads without its data."""

    @abstractmethod
    def losses(self, model: nn.Module, batch: Batch) -> Losses:
        """Compute each sample's loss. The trainer calls this under autocast.

        Only dropout may draw random numbers here. Draw noise in `Dataset.batch`, and put it in the
        batch, so that the step can be replayed.
        """

    # Evaluating

    def decode_records(
        self, model: nn.Module, batch: Batch, outputs: Mapping[str, Tensor]
    ) -> list[dict[str, Any]]:
        """Make one record for each sample, such as its transcript, from `Losses.outputs`."""
        return []

    def score(self, records: list[dict[str, Any]]) -> Scores:
        """Compute metrics other than the loss, from the records of a whole split."""
        return Scores()

    def preview(self, model: nn.Module, stem: Path) -> Path | None:
        """At each validation, write a file at `stem` plus any suffix, and return its path."""
        return None

    # Weights

    def pretrained(self) -> Pretrained | None:
        """Return weights for a new run to start from. Resumed runs and `load` do not ask."""
        return None

    def frozen_base(self) -> FrozenBase | None:
        """Name the pretrained model that `build_model` reads every frozen parameter from.

        Checkpoints, incidents and exports then leave those parameters out.
        """
        return None

    def build_helpers(self) -> dict[str, nn.Module]:
        """Build the modules that only `losses` needs, such as a teacher or a projector.

        `losses` finds them as `model.helpers.NAME`. Their trainable parameters are optimized and
        checkpointed. They are never exported, and `load` does not build them.
        """
        return {}

    # Using a trained model

    def transcribe(self, model: nn.Module, audio: Recording) -> Iterator[Word]:
        """Yield the words of a recording, for `steadytrain transcribe`."""
        raise self.cannot("transcribe")

    def generate(self, model: nn.Module, prompts: Sequence[str]) -> Iterator[tuple[str, Output]]:
        """Yield each prompt with an image, `Speech` or `Media`, for `steadytrain sample`."""
        raise self.cannot("generate")

    # Exporting

    def signature(self) -> Signature | dict[str, Signature] | None:
        """Say how the model is called, or each submodule by name. ONNX and fp16 exports need it."""
        return None

    def export_as(self, file_format: str, tensors: Mapping[str, Tensor], out: Path) -> None:
        """Write the stored tensors into the folder `out`, in one of `export_formats`."""
        raise NotImplementedError


def recipe_class(values: Mapping[str, Any]) -> type[Recipe[Any]]:
    """Imports the recipe that plain config values name."""
    choice = validate(RecipeChoice, values.get("recipe") or {}, "recipe")
    return import_class(choice.target, Recipe)  # type: ignore[type-abstract]


def load_recipe(values: Mapping[str, Any], assets: Mapping[str, Any] | None = None) -> Recipe[Any]:
    """The recipe that plain config values name, with the values checked against its schema."""
    recipe_type = recipe_class(values)
    return recipe_type(validate(recipe_type.config_type, values), assets)
