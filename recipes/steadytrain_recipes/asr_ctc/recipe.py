"""The ASR recipe."""

import json
import logging
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from steadytrain import InputError, Losses, Pretrained, Recipe, Scores, Signature, Word
from steadytrain.data import (
    Batch,
    Clip,
    Dataset,
    Inspection,
    Problems,
    Recording,
    SplitName,
    Utterances,
    corpus_paths,
    inspect_speech,
    read_audio,
    read_speech,
)
from steadytrain.nn import ctc_loss, length_mask
from steadytrain_recipes import SPOKEN_DIGITS
from steadytrain_recipes.asr_ctc.beam_search import BeamSearch
from steadytrain_recipes.asr_ctc.checks import Transcripts
from steadytrain_recipes.asr_ctc.config import AsrConfig
from steadytrain_recipes.asr_ctc.dataset import CtcDataset
from steadytrain_recipes.asr_ctc.decoding import Search, greedy, words_of
from steadytrain_recipes.asr_ctc.encoders import Encoder
from steadytrain_recipes.asr_ctc.long_audio import passages, stitched
from steadytrain_recipes.asr_ctc.scoring import score_transcripts
from steadytrain_recipes.asr_ctc.tokenizers import BLANK, Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

_WINDOW_SECONDS = (2.0, 30.0)
_EXAMPLE_SECONDS = [[2.0, 1.5], [0.7], [1.1, 3.3, 2.6], [9.0]]


class AsrCtc(Recipe[AsrConfig]):
    config_type = AsrConfig
    monitor = "wer"
    charts: ClassVar[Mapping[str, str | None]] = {
        "valid/wer": "Validation WER",
        "valid/cer": None,
        "valid/blank_share": None,
    }
    _example_clip: Clip | None = None

    @cached_property
    def encoder(self) -> Encoder:
        return self.config.model.encoder(self.config.features, self.assets)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.assets["tokenizer"])

    @cached_property
    def search(self) -> Search:
        decoding = self.config.decoding.model_copy(update={"lm": self._language_model()})
        return BeamSearch(decoding, self.tokenizer) if decoding.beam or decoding.lm else greedy

    def dataset(self, split: SplitName) -> Dataset | None:
        if not (utterances := self._read(split)):
            return None
        self._transcripts(utterances, split).refuse_or_warn()
        if split == "train":
            self.assets["long_seconds"] = float(np.quantile(utterances.seconds, 0.98))
            _ = self.search  # a bad language model should fail now, not at the first validation
        if utterances[0].clip.kind == "file":
            self._example_clip = utterances[0].clip
        is_train = split == "train"
        return CtcDataset(utterances, self.tokenizer, self.encoder, self.config, is_train)

    def inspect(self, split: SplitName) -> Inspection | None:
        problems = Problems(self.config.data.skip_bad_samples)
        if (utterances := self._read(split, problems)) is None:
            return None
        if "tokenizer" in self.assets or (split == "train" and any(utterances.texts())):
            self._transcripts(utterances, split).list_into(problems)
        return inspect_speech(utterances, problems, split)

    def build_model(self) -> nn.Module:
        return self.encoder.build(self.tokenizer.classes, self.config.stability)

    def pretrained(self) -> Pretrained | None:
        return self.encoder.pretrained(bool(self.encoder.own_tokens(self.config.tokenizer.kind)))

    def row_labels(self) -> dict[str, list[str]]:
        return dict.fromkeys(["output.weight", "output.bias"], self.tokenizer.labels)

    def losses(self, model: nn.Module, batch: Batch) -> Losses:
        masks = batch.tensors.get("kept_frames"), batch.tensors.get("kept_bins")
        logits, frames = model(batch["audio"], batch["samples"], *masks)
        ctc = ctc_loss(
            logits, batch["frames"], batch["tokens"], batch["token_counts"], self.config.stability
        )
        blanks = ((logits.argmax(-1) == BLANK) & length_mask(frames, logits.shape[1])).sum(1)
        losses = Losses(ctc.values, ctc.zeroed, {"blank_share": blanks / frames})
        if not model.training:
            texts = map(self._text, logits.float().cpu(), frames.tolist())
            rows = zip(batch.ids, batch.texts["text"], texts, strict=True)
            losses.records = [{"id": i, "reference": r, "hypothesis": h} for i, r, h in rows]
        return losses

    def score(self, records: list[dict[str, Any]]) -> Scores:
        return score_transcripts(records)

    def transcribe(self, model: nn.Module, audio: Recording) -> Iterator[Word]:
        rate, device = self.config.features.sample_rate, next(model.parameters()).device
        period = self.encoder.stride / rate

        def forward(start: int, count: int | None) -> Tensor:
            samples = audio.read(start * period, count and count * period, rate).to(device)
            logits, _ = model(samples[None], torch.tensor([len(samples)], device=device))
            if not logits.isfinite().all():
                raise InputError(
                    f"The model's output for {audio.name} is not finite. Check its samples."
                )
            return logits[0].float().log_softmax(-1).cpu()

        window = self.config.decoding.window_seconds or self.encoder.window_seconds
        window = window or float(np.clip(self.assets["long_seconds"], *_WINDOW_SECONDS))
        parts = stitched(forward, int(audio.seconds / period), round(window / period))
        for first, log_probs in passages(parts, self.tokenizer):
            for text, *frames in words_of(self.search(log_probs), self.tokenizer):
                times = (min((first + frame) * period, audio.seconds) for frame in frames)
                yield Word(text, *(round(time, 3) for time in times))

    def signature(self) -> Signature:
        rate, files = self.config.features.sample_rate, sorted(SPOKEN_DIGITS.glob("test/*.opus"))
        speech = torch.cat([read_audio(Clip(file), rate) for file in files[:12]])
        examples = []
        for lengths in _EXAMPLE_SECONDS:
            clips = [speech[row * rate :][: int(s * rate)] for row, s in enumerate(lengths)]
            samples = torch.tensor([len(clip) for clip in clips])
            examples.append({"audio": pad_sequence(clips, True), "samples": samples})
        dynamic = {"audio": {0: "batch", 1: "length"}, "samples": {0: "batch"}}
        return Signature(examples, dynamic, ["logits", "frames"])

    def export_files(self, out: Path) -> None:
        labels = json.dumps(self.tokenizer.labels, ensure_ascii=False)
        (out / "tokens.json").write_text(labels + "\n", encoding="utf-8")
        if source := self._language_model():
            shutil.copyfile(source, out / self._exported_lm_name())

    def next_command(self, run: str) -> list[str]:
        return ["transcribe", run, str(self._example_clip.path) if self._example_clip else "AUDIO"]

    def _language_model(self) -> Path | None:
        if (named := self.config.decoding.lm) is None:
            return None
        if self.home and (exported := self.home / self._exported_lm_name()).is_file():
            return exported
        if not named.exists():
            raise InputError(
                f"There is no language model {named}. Set decoding.lm to where it is, or to null."
            )
        return named

    def _exported_lm_name(self) -> str:
        """Depends on `decoding.lm`, so that setting another path overrides the exported copy."""
        named = str(self.config.decoding.lm)
        return f"lm-{zlib.crc32(os.fsencode(named)):08x}.arpa{'.gz' * named.endswith('.gz')}"

    def _read(self, split: SplitName, problems: Problems | None = None) -> Utterances | None:
        text = self.config.text
        if own := self.encoder.own_tokens(self.config.tokenizer.kind):
            self.assets.setdefault("tokenizer", own)
            text = text.model_copy(update={"case": own["case"]} if text.case == "keep" else {})
        paths, required = corpus_paths(self.config.data, split, SPOKEN_DIGITS)
        return read_speech(paths, split, required, self.config.data, text, problems)

    def _transcripts(self, utterances: Utterances, split: SplitName) -> Transcripts:
        """The first split that is read, which is the training one, sets the tokens."""
        if "tokenizer" not in self.assets:
            self.assets["tokenizer"] = stored = self.config.tokenizer.fit(utterances)
            log.info("Tokens: %d, by %s", self.tokenizer.classes - 1, stored["kind"])
        return Transcripts(utterances, split, self.tokenizer, self.encoder, self.config)

    def _text(self, logits: Tensor, frames: int) -> str:
        path = self.search(logits[:frames].log_softmax(-1).nan_to_num())
        return " ".join(word.text for word in words_of(path, self.tokenizer))
