"""The part of a speech recognition recipe that does not depend on its model."""

import json
import unicodedata
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from anyascii import anyascii
from torch import Tensor, nn

from steadytrain import Config, Recipe, Scores
from steadytrain.data import (
    Batch,
    Clip,
    Problems,
    SpeechDataConfig,
    SplitName,
    TextConfig,
    Utterances,
    corpus_paths,
    read_speech,
)
from steadytrain_recipes import SPOKEN_DIGITS
from steadytrain_recipes.asr.augment import AugmentConfig
from steadytrain_recipes.asr.dataset import AsrDataset
from steadytrain_recipes.asr.normalizers import load_normalizer, read_spellings
from steadytrain_recipes.asr.scoring import COUNTS, ScoringConfig, rate_to_beat, score_transcripts
from steadytrain_recipes.asr.tokenizers import Tokenizer


class AsrRecipeConfig(Config):
    fixed_by_weights: ClassVar[tuple[str, ...]] = (*Config.fixed_by_weights, "text")
    not_exported: ClassVar[tuple[str, ...]] = (*Config.not_exported, "augment")
    advice_at_inference: ClassVar[Mapping[str, str]] = {
        "text": "To score with or without case and punctuation, set scoring.normalizer."
    }
    changes_scores: ClassVar[tuple[str, ...]] = ("scoring",)

    data: SpeechDataConfig = SpeechDataConfig()
    text: TextConfig = TextConfig()
    augment: AugmentConfig = AugmentConfig()
    scoring: ScoringConfig = ScoringConfig()


ConfigT = TypeVar("ConfigT", bound=AsrRecipeConfig)


class AsrRecipe(Recipe[ConfigT]):
    """It reads corpora and scores transcripts. A subclass also writes `hypotheses`."""

    config_type: ClassVar[type[Config]] = AsrRecipeConfig
    charts: ClassVar[Mapping[str, str | None]] = {
        "valid/wer": "Validation WER",
        **{f"valid/{name}": None for name in ("cer", *COUNTS)},
    }
    _example_clip: Clip | None = None

    @cached_property
    def monitor(self) -> str:  # type: ignore[override]
        return self.config.scoring.metric

    @abstractmethod
    def hypotheses(
        self, model: nn.Module, batch: Batch, outputs: Mapping[str, Tensor]
    ) -> list[str]:
        """Each sample's transcript, in evaluation. `outputs` are those of `losses`."""

    def read_utterances(
        self, split: SplitName, problems: Problems | None = None, text: TextConfig | None = None
    ) -> Utterances | None:
        """As `read_speech` does. Without any data in the config, from the bundled digits."""
        config = self.config
        load_normalizer(config.scoring.normalizer, lambda: self._spellings)  # so that it fails now
        paths, required = corpus_paths(config.data, split, SPOKEN_DIGITS)
        utterances = read_speech(paths, split, required, config.data, text or config.text, problems)
        if utterances and utterances[0].clip.kind == "file":
            self._example_clip = utterances[0].clip
        return utterances

    def check_augmentation(self, dataset: AsrDataset) -> None:
        """For the training data: refuses bad noise files now. A stored model needs none."""
        if self.loaded_from is None:
            _ = dataset.add_noise.recordings

    def decode_records(
        self, model: nn.Module, batch: Batch, outputs: Mapping[str, Tensor]
    ) -> list[dict[str, Any]]:
        details = map(json.loads, batch.texts.get("details") or ["{}"] * len(batch))
        texts = batch.texts["text"], self.hypotheses(model, batch, outputs)
        return [
            {"id": name, "reference": reference, "hypothesis": hypothesis} | more
            for name, reference, hypothesis, more in zip(batch.ids, *texts, details, strict=True)
        ]

    def score(self, records: list[dict[str, Any]]) -> Scores:
        name, references = self.config.scoring.normalizer, [r["reference"] for r in records]
        normalizer = load_normalizer(name, lambda: self._spellings, references)
        return score_transcripts(records, name, normalizer, self.monitor == "cer")

    def score_by_chance(self, scores: Scores) -> float | None:
        if self.monitor not in ("wer", "cer") or not scores.records:
            return None
        return rate_to_beat(scores.records, self.monitor == "cer")

    def similar_labels(self, label: str) -> Sequence[str]:
        return similar_letters(label)

    def export_files(self, out: Path) -> None:
        if isinstance(tokenizer := getattr(self, "tokenizer", None), Tokenizer):
            labels = json.dumps(tokenizer.labels, ensure_ascii=False)
            (out / "tokens.json").write_text(labels + "\n", encoding="utf-8")

    def next_command(self, run: str) -> list[str]:
        if self.has("transcribe") and self._example_clip:
            return ["transcribe", run, str(self._example_clip.path)]
        return super().next_command(run)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return read_spellings(self.config.scoring.spellings)


def similar_letters(token: str) -> list[str]:
    """The token in its other case and, for a letter of any script, the nearest Latin one."""
    letters = [token.swapcase()]
    if len(token) == 1 and unicodedata.category(token)[0] in "LM":
        sound = anyascii(token).strip("'`")[:1]
        letters += [sound, sound.swapcase()] if sound.isalpha() else []
    return letters
