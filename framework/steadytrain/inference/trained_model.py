"""A stored model, ready for use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from steadytrain._util.paths import local_path
from steadytrain._util.process import environment_kept
from steadytrain._util.seeding import random_state_kept, seed_torch
from steadytrain._util.tensors import map_tensors, tensors_in
from steadytrain.batching.order import Split
from steadytrain.batching.splits import knows_its_data, load_splits, split_names
from steadytrain.config import overrides as grammar
from steadytrain.config.changes import flatten
from steadytrain.config.overrides import section_of
from steadytrain.config.validation import validate
from steadytrain.data.audio.reading import Recording
from steadytrain.distributed.device import pick_device
from steadytrain.errors import InputError
from steadytrain.inference.onnx import OnnxModel
from steadytrain.inference.recipe_options import RecipeOptions
from steadytrain.inference.stored_model import StoredModel
from steadytrain.recipe_extras import Output, Scores, Speech, Word
from steadytrain.stability.applying import RunGuards
from steadytrain.stability.flags import Stability
from steadytrain.stability.kernels import tf32
from steadytrain.stability.precision import evaluating, widen_as_stored
from steadytrain.store.model_state import (
    HELPERS,
    add_helpers,
    built_model,
    has_helpers,
    left_out,
    load_stored_state,
    refuse_other_base,
)
from steadytrain.store.weights import Weights, stored_helpers
from steadytrain.training.evaluation import evaluate
from steadytrain.training.failures import advising_on_memory
from steadytrain.training.setup import loader_for
from steadytrain.training.warm_start import warm_start

Audio = Path | str | Tensor | np.ndarray
MOST_PER_CLASS = 1_000_000


def load(run: Path | str, *overrides: str) -> "TrainedModel":
    """From a run, a checkpoint or an export, or a speech model's hub name or folder.

    Overrides are as typed: "trainer.device=cpu".
    """
    with environment_kept():
        return TrainedModel(local_path(run), overrides)


class TrainedModel:
    """What `load` returns. It reads no training data, and works in the stored precision."""

    def __init__(self, run: Path | StoredModel, overrides: Sequence[str] = ()) -> None:
        stored = run if isinstance(run, StoredModel) else StoredModel(run)
        self.path, self.folder = stored.path, stored.folder
        self.stored, self.is_pretrained, self._overrides = stored, stored.is_pretrained, overrides
        self.recipe = stored.recipe(overrides)
        self.config = config = self.recipe.config
        self.device = pick_device(config.trainer)
        self.model: nn.Module = (stored.graph or self._built(stored.weights)).eval()
        stored.weights.tensors = {}  # the model has them now

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own forward pass, without gradients. Results go where the inputs are."""
        given = tensors_in((args, kwargs))
        args, kwargs = map_tensors(lambda tensor: tensor.to(self.device), (args, kwargs))
        with self.running():
            outputs = self.model(*args, **kwargs)
        return map_tensors(lambda tensor: tensor.to(given[0].device), outputs) if given else outputs

    def input_paths(self) -> list[Path]:
        """What no command on this model may replace."""
        return self.stored.input_paths(self.config)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Evaluation mode, in the run's precision."""
        trainer = self.config.trainer
        with tf32(trainer.tf32), evaluating(self.model, self.device, trainer.chosen_precision):
            yield

    def evaluate(self) -> dict[str, Scores]:
        """Score the test or validation data that `load` was given, or else the run's own."""
        overrides = map(grammar.parse, self._overrides)
        given = dict(flatten({override.key_or_group: override.value() for override in overrides}))
        named = [v for key, v in given.items() if key.startswith(("data.test", "data.valid"))]
        paths = (
            path for value in named for path in (value if isinstance(value, list) else [value])
        )
        data = self.config.data
        data.forget_corpus((Path(str(path)) for path in paths if path != "null"), given)

        names = split_names(data)[1:]
        wanted = [
            n for n in names if given.get(f"data.{n.replace('/', '_sets.')}", "null") != "null"
        ]
        if self.is_pretrained:  # it has no data of its own, and none is held out
            wanted = wanted or ["test"] * bool(data.root)
        elif knows_its_data(self.recipe.assets) or data.train or data.root:
            wanted = wanted or names
        if not (splits := load_splits(self.recipe, wanted)):
            raise InputError("There is no data to score. Give a manifest, or set data.test.")
        return {name: self._score(split, name) for name, split in splits.items()}

    def add_helpers(self) -> None:
        """Internal. For a loss that uses them."""
        if has_helpers(self.model):
            return
        with random_state_kept(self.device):
            seed_torch(self.config.seed, self.device)
            add_helpers(self.recipe, self.model)
        if has_helpers(self.model):
            stored, helpers = stored_helpers(self.path), self.model.get_submodule("helpers").eval()
            trained = [
                name for name, p in helpers.named_parameters(HELPERS[:-1]) if p.requires_grad
            ]
            if lacking := set(trained) - set(stored):
                raise InputError(
                    f"The recipe's loss needs {min(lacking)}, which {self.folder} lacks. "
                    "Give the run itself, or let `losses` use that helper only if `model.training`."
                )
            self.model.load_state_dict(stored, strict=False)
            RunGuards(self.model.to(self.device), self.config.stability)

    def transcribe(self, audio: Audio, sample_rate: int | None = None) -> str:
        """A file of any length, or the samples of one channel with their sample rate."""
        return " ".join(word.text for word in self.words(audio, sample_rate))

    def words(
        self, audio: Audio, sample_rate: int | None = None, language: str | None = None
    ) -> list[Word]:
        """The transcript's words, with their times. Only Whisper makes use of a `language`."""
        if not self.recipe.has("transcribe"):
            raise self.recipe.cannot("transcribe")
        recording = Recording(audio, sample_rate, language)
        with self.running():
            return list(self.recipe.transcribe(self.model, recording))

    def sample(
        self, per_class: int = 1, classes: Sequence[str] = (), **options: Any
    ) -> dict[str, list[Output]]:
        """Images of these classes, or of all. `options` are the recipe's options of `sample`."""
        found: dict[str, list[Output]] = {}
        with self._with_options(options):
            for name, picture in self.each_sample(per_class, classes):
                found.setdefault(name, []).append(picture)
        return found

    def each_sample(
        self, per_class: int = 1, classes: Sequence[str] = ()
    ) -> Iterator[tuple[str, Output]]:
        """One at a time, each with its class, for more than fit in memory."""
        if not 0 <= per_class <= MOST_PER_CLASS:
            raise InputError(f"Ask for 1 to {MOST_PER_CLASS:,} images of a class at a time.")
        names = [classes] if isinstance(classes, str) else list(map(str, classes))
        yield from self._each_running(self.recipe.sample(self.model, per_class, names))

    def generate(self, prompt: str, **options: Any) -> list[Output]:
        """Images for a prompt. `options` are the recipe's options of `sample`."""
        with self._with_options(options):
            return [picture for _, picture in self.each_generated([prompt])]

    def each_generated(self, prompts: Sequence[str] = ()) -> Iterator[tuple[str, Output]]:
        """One at a time, each with its prompt. No prompts means the run's own."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        yield from self._each_running(self.recipe.generate(self.model, prompts))

    def speak(self, text: str, **options: Any) -> Speech:
        """The text as audio. `options` are the recipe's options of `sample`."""
        with self._with_options(options), self.running():
            return self.recipe.speak(self.model, text)

    def _score(self, split: Split, name: str) -> Scores:
        loader = loader_for(self.config, self.device)
        with advising_on_memory(self.recipe, name):
            split.dataset.prepare(self.device)
            try:
                with self.running():
                    return evaluate(self.recipe, self.model, loader, split, name)
            except AttributeError as error:  # helpers are built only if the loss asks for them
                if error.name != "helpers" or has_helpers(self.model):
                    raise
            self.add_helpers()
            with self.running():
                return evaluate(self.recipe, self.model, loader, split, name)

    def _each_running(self, samples: Iterator[tuple[str, Output]]) -> Iterator[tuple[str, Output]]:
        while True:
            with self.running():  # not across the yield, or the caller would run under it too
                sample = next(samples, None)
            if sample is None:
                return
            yield sample

    @contextmanager
    def _with_options(self, given: Mapping[str, Any]) -> Iterator[None]:
        config = self.config
        if given:
            values = config.model_dump(mode="json")
            options = RecipeOptions(values, "sample")
            for name, value in given.items():
                for key in options.keys_of(name):
                    section_of(values, key)[key.rpartition(".")[2]] = value
            self.recipe.config = validate(type(config), values)
        try:
            yield
        finally:
            self.recipe.config = config

    def _built(self, weights: Weights) -> nn.Module:
        refuse_other_base(weights.base, self.recipe.frozen_base())
        with random_state_kept(self.device):
            model = built_model(self.recipe).to(self.device)
        for name in weights.graphs:
            model.set_submodule(name, OnnxModel(self.path.with_name(f"{name}.onnx")))
            left_out(model).add(f"{name}.anchor")
        widen_as_stored(model, weights.tensors)
        try:
            if self.is_pretrained:
                warm_start(self.recipe, model)
            else:
                load_stored_state(model, weights.tensors)
        except RuntimeError as error:
            raise InputError(f"{self.path} does not fit the model that it names: {error}") from None
        if not weights.graphs:  # those have the flags' casts built in
            RunGuards(model, _without_helpers(self.config.stability))
        return model


def _without_helpers(flags: Stability) -> Stability:
    """A cure may have named a helper's module, which a loaded model lacks."""
    lists = {key: getattr(flags, key) or [] for key in ("fp32_modules", "grad_clamp_modules")}
    kept = {key: [n for n in names if not n.startswith(HELPERS)] for key, names in lists.items()}
    changed = {key: names for key, names in kept.items() if names != lists[key]}
    return flags.model_copy(update=changed) if changed else flags
