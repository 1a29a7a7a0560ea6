"""The text-to-speech recipe."""

import logging
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain import InputError, Losses, Recipe, Signature, Speech
from steadytrain.data import (
    Batch,
    Dataset,
    Inspection,
    Problems,
    SplitName,
    Utterances,
    corpus_paths,
    inspect_speech,
    read_speech,
)
from steadytrain.diffusion import Objective, sample
from steadytrain.errors import abridge
from steadytrain.nn import length_mask
from steadytrain_recipes import SPOKEN_DIGITS
from steadytrain_recipes.asr import similar_letters
from steadytrain_recipes.speech_dit.config import SpeechDitConfig
from steadytrain_recipes.speech_dit.dataset import MelDataset
from steadytrain_recipes.speech_dit.features import LIMIT, Mel
from steadytrain_recipes.speech_dit.text import NO_TEXT, Alphabet

log = logging.getLogger(__name__)


class SpeechDit(Recipe[SpeechDitConfig]):
    config_type = SpeechDitConfig

    @cached_property
    def alphabet(self) -> Alphabet:
        return Alphabet(self.assets["characters"])

    @cached_property
    def objective(self) -> Objective:
        return self.config.diffusion.build()

    def dataset(self, split: SplitName) -> Dataset | None:
        if not (utterances := self._read(split)):
            return None
        if "characters" not in self.assets:
            self._learn_from(utterances)
        if unknown := sorted(utterances.characters() - set(self.alphabet.characters)):
            log.warning(
                "Skipping %s characters that are not in the training text: %s",
                split,
                abridge(unknown),
            )
        return MelDataset(utterances, self.alphabet, self.config, split == "train")

    def inspect(self, split: SplitName) -> Inspection | None:
        problems = Problems(self.config.data.skip_bad_samples)
        utterances = self._read(split, problems)
        return None if utterances is None else inspect_speech(utterances, problems, split)

    def build_model(self) -> nn.Module:
        config, symbols = self.config, len(self.alphabet.symbols)
        return config.model.build(config.features.values, symbols, config.stability)

    def row_labels(self) -> dict[str, list[str]]:
        return {"characters.weight": self.alphabet.symbols}

    def similar_labels(self, label: str) -> Sequence[str]:
        return similar_letters(label)

    def losses(self, model: nn.Module, batch: Batch) -> Losses:
        timesteps, lengths = batch["timesteps"], batch["lengths"]
        noised, target = self.objective.noised_and_target(batch["mel"], batch["noise"], timesteps)
        prediction = model(noised, timesteps, batch["text"], lengths)
        errors = self.objective.errors(prediction, target, timesteps).square()
        return Losses((errors.mean(2) * length_mask(lengths, errors.shape[1])).sum(1))

    def speak(self, model: nn.Module, text: str) -> Speech:
        text, longest = self.config.text.normalize(text), self.assets["longest_text"]
        if not 0 < len(text) <= 2 * longest:
            raise InputError(
                f"Give 1 to {2 * longest} characters at a time, twice the longest training text. "
                f"This has {len(text)}."
            )
        if unknown := sorted(set(text) - set(self.alphabet.characters)):
            raise InputError(
                f"The model was not trained on {abridge(map(repr, unknown))}. Spell the text with "
                f"{self.alphabet.characters!r}."
            )
        if self.config.sampling.guidance != 1 and not self.config.data.text_dropout:
            raise InputError("With data.text_dropout=0, a run cannot guide. Use --guidance 1.")
        if not np.isfinite((speech := self._generate(model, text)).samples).all():
            raise InputError("The model's output is not finite. Use an earlier checkpoint.")
        return speech

    def preview(self, model: nn.Module, stem: Path) -> Path:
        self._generate(model, self.assets["example"]).save(stem.with_suffix(".wav"))
        return stem.with_suffix(".wav")

    def signature(self) -> Signature:
        rng, examples = torch.Generator().manual_seed(0), []
        for lengths in ([30, 21], [9], [70, 44, 5]):
            count, size = len(lengths), max(lengths)
            text = torch.from_numpy(self.alphabet.spread(self.assets["example"], size))
            noised = torch.randn(count, size, self.config.features.values, generator=rng)
            inputs = {"noised": noised, "timesteps": torch.linspace(999, 100, count).round()}
            inputs |= {"text": text.repeat(count, 1, 1), "lengths": torch.tensor(lengths)}
            examples.append(inputs)
        batch, both = {0: "batch"}, {0: "batch", 1: "tokens"}
        dynamic = {"noised": both, "timesteps": batch, "text": both, "lengths": batch}
        return Signature(examples, dynamic, ["prediction"])

    def prepare_export(self, config: dict[str, Any], assets: dict[str, Any]) -> None:
        assets["example"] = assets["characters"].strip()  # in place of a training transcript

    def next_command(self, run: str) -> list[str]:
        return ["sample", run, "--text", self.assets.get("example", "TEXT"), "--out", "samples"]

    def _read(self, split: SplitName, problems: Problems | None = None) -> Utterances | None:
        paths, required = corpus_paths(self.config.data, split, SPOKEN_DIGITS)
        return read_speech(paths, split, required, self.config.data, self.config.text, problems)

    def _learn_from(self, utterances: Utterances) -> None:
        counts = utterances.cached(
            "text lengths", lambda: {"counts": np.fromiter(map(len, utterances.texts()), np.int32)}
        )["counts"]
        if not counts.any():
            raise InputError("Every training transcript is empty. Give each utterance its text.")
        line = np.linalg.lstsq(np.vander(counts, 2), utterances.seconds, rcond=None)[0]
        self.assets |= {
            "characters": "".join(sorted(utterances.characters() | {" "})),
            "seconds_by_characters": line.tolist(),
            "longest_text": int(counts.max()),
            "example": next(filter(None, utterances.texts())),
        }

    def _generate(self, model: nn.Module, text: str) -> Speech:
        """The noise, and so the voice, depends on the seed and the text alone."""
        config, device = self.config, next(model.parameters()).device
        seconds = max(float(np.polyval(self.assets["seconds_by_characters"], len(text))), 0)
        tokens = config.features.tokens(seconds)
        rng = np.random.default_rng([config.seed, zlib.crc32(text.encode())])
        symbols = torch.from_numpy(self.alphabet.spread(text, tokens))[None].to(device)
        no_text, lengths = torch.full_like(symbols, NO_TEXT), torch.tensor([tokens], device=device)

        def predict(noised: Tensor, timesteps: Tensor, conditioned: bool) -> Tensor:
            return model(noised, timesteps, symbols if conditioned else no_text, lengths)

        def noise() -> Tensor:
            return torch.from_numpy(rng.standard_normal((1, tokens, config.features.values), "f"))

        mel = sample(predict, noise().to(device), self.objective, config.sampling, LIMIT, noise)[0]
        return Speech(Mel(config.features).decode(mel).numpy(), config.features.sample_rate)
