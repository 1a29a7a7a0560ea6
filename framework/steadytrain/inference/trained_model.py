"""A stored model, ready for use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor, nn

from steadytrain._util.paths import local_path
from steadytrain._util.process import environment_kept
from steadytrain._util.seeding import random_state_kept
from steadytrain._util.tensors import map_tensors, tensors_in
from steadytrain.config.overrides import section_of
from steadytrain.config.validation import validate
from steadytrain.data.audio.recording import Recording
from steadytrain.distributed.device import pick_device
from steadytrain.errors import InputError
from steadytrain.inference.recipe_options import RecipeOptions
from steadytrain.inference.stored_model import StoredModel, input_paths
from steadytrain.recipe import PromptSampler, Sampler, Speaker, Speech, Transcriber, Word
from steadytrain.stability.applying import RunGuards
from steadytrain.stability.backends import tf32
from steadytrain.stability.precision import evaluating
from steadytrain.stability.weight_dtypes import widen_as_stored
from steadytrain.store.weights import Weights, built_model, load_stored_state, refuse_other_base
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
        self.is_pretrained, self.origin = stored.is_pretrained, stored.origin
        self.recipe = stored.recipe(overrides)
        self.config = config = self.recipe.config
        self.device = pick_device(config.trainer)
        self.model: nn.Module = (stored.graph or self._built(stored.weights)).eval()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own forward pass, without gradients. Results go where the inputs are."""
        given = tensors_in((args, kwargs))
        args, kwargs = map_tensors(lambda tensor: tensor.to(self.device), (args, kwargs))
        with self.running():
            outputs = self.model(*args, **kwargs)
        return map_tensors(lambda tensor: tensor.to(given[0].device), outputs) if given else outputs

    def input_paths(self) -> list[Path]:
        """What no command on this model may replace."""
        return input_paths(self.path, self.folder, self.config)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Evaluation mode, in the run's precision."""
        trainer = self.config.trainer
        with tf32(trainer.tf32), evaluating(self.model, self.device, trainer.chosen_precision):
            yield

    def transcribe(self, audio: Audio, sample_rate: int | None = None) -> str:
        """A file of any length, or the samples of one channel with their sample rate."""
        return " ".join(word.text for word in self.words(audio, sample_rate))

    def words(
        self, audio: Audio, sample_rate: int | None = None, language: str | None = None
    ) -> list[Word]:
        """The transcript's words, with their times. Only Whisper makes use of a `language`."""
        if not isinstance(self.recipe, Transcriber):
            raise self._cannot("transcribe")
        recording = Recording(audio, sample_rate, language)
        with self.running():
            return list(self.recipe.transcribe(self.model, recording))

    def sample(
        self, per_class: int = 1, classes: Sequence[str] = (), **options: Any
    ) -> dict[str, list[Image]]:
        """Images of these classes, or of all. `options` are the recipe's options of `sample`."""
        found: dict[str, list[Image]] = {}
        with self._with_options(options):
            for name, picture in self.each_sample(per_class, classes):
                found.setdefault(name, []).append(picture)
        return found

    def each_sample(
        self, per_class: int = 1, classes: Sequence[str] = ()
    ) -> Iterator[tuple[str, Image]]:
        """One at a time, each with its class, for more than fit in memory."""
        if not isinstance(self.recipe, Sampler):
            speaks = ". Give it --text, or call `speak`" * isinstance(self.recipe, Speaker)
            if isinstance(self.recipe, PromptSampler):
                raise self._cannot("have classes. Give it --prompt, or call `generate`")
            raise self._cannot(f"sample images{speaks}")
        if not 0 <= per_class <= MOST_PER_CLASS:
            raise InputError(f"Ask for 1 to {MOST_PER_CLASS:,} images of a class at a time.")
        names = [classes] if isinstance(classes, str) else list(map(str, classes))
        yield from self._each_running(self.recipe.sample(self.model, per_class, names))

    def generate(self, prompt: str, **options: Any) -> list[Image]:
        """Images for a prompt. `options` are the recipe's options of `sample`."""
        with self._with_options(options):
            return [picture for _, picture in self.each_generated([prompt])]

    def each_generated(self, prompts: Sequence[str] = ()) -> Iterator[tuple[str, Image]]:
        """One at a time, each with its prompt. No prompts means the run's own."""
        if not isinstance(self.recipe, PromptSampler):
            raise self._cannot("take a prompt")
        prompts = [prompts] if isinstance(prompts, str) else prompts
        yield from self._each_running(self.recipe.generate(self.model, prompts))

    def speak(self, text: str, **options: Any) -> Speech:
        """The text as audio. `options` are the recipe's options of `sample`."""
        if not isinstance(self.recipe, Speaker):
            raise self._cannot("speak a text")
        with self._with_options(options), self.running():
            return self.recipe.speak(self.model, text)

    def _each_running(self, samples: Iterator[tuple[str, Image]]) -> Iterator[tuple[str, Image]]:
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
                for key in options.keys_of_keyword(name):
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
        widen_as_stored(model, weights.tensors)
        try:
            if self.is_pretrained:
                warm_start(self.recipe, model)
            else:
                load_stored_state(model, weights.tensors)
        except RuntimeError as error:
            raise InputError(f"{self.path} does not fit the model that it names: {error}") from None
        RunGuards(model, self.config.stability)
        return model

    def _cannot(self, verb: str) -> InputError:
        name = self.config.recipe.name
        return InputError(f"{self.path.parent} is a run of recipe={name}, which does not {verb}.")
