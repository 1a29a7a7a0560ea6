"""The ASR recipe."""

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

from steadytrain import InputError, Losses, Pretrained, Scores, Signature, Word
from steadytrain.data import (
    Batch,
    Dataset,
    Inspection,
    Problems,
    Recording,
    SplitName,
    Utterances,
    inspect_speech,
)
from steadytrain.nn import CtcLosses, ctc_loss, length_mask
from steadytrain.pretrained import ModelFiles
from steadytrain_recipes.asr import BLANK, AsrRecipe, Tokenizer, example_speech, load_tokenizer
from steadytrain_recipes.asr_ctc import hub, hub_vocabulary, plan
from steadytrain_recipes.asr_ctc.beam_search import BeamSearch
from steadytrain_recipes.asr_ctc.checks import Transcripts
from steadytrain_recipes.asr_ctc.config import AsrConfig
from steadytrain_recipes.asr_ctc.consistency import disagreement
from steadytrain_recipes.asr_ctc.dataset import CtcDataset
from steadytrain_recipes.asr_ctc.decoding import Search, greedy, words_of
from steadytrain_recipes.asr_ctc.encoders import Encoder
from steadytrain_recipes.asr_ctc.feature_models import FeatureEncoder
from steadytrain_recipes.asr_ctc.hub_encoder import HubEncoder
from steadytrain_recipes.asr_ctc.hub_export import save_for_transformers
from steadytrain_recipes.asr_ctc.learning_rates import choose_rates
from steadytrain_recipes.asr_ctc.long_audio import passages, stitched
from steadytrain_recipes.asr_ctc.model import ConformerConfig
from steadytrain_recipes.asr_ctc.text_style import needs_turkic_case, style_of, styled
from steadytrain_recipes.asr_ctc.vocabulary import Vocabulary, inherited_tokens

log = logging.getLogger(__name__)

_WINDOW_SECONDS = (2.0, 30.0)
_EXAMPLE_SECONDS = [[2.0, 1.5], [0.7], [1.1, 3.3, 2.6], [9.0]]


class AsrCtc(AsrRecipe[AsrConfig]):
    config_type = AsrConfig
    export_formats = ("transformers",)
    charts: ClassVar[Mapping[str, str | None]] = {**AsrRecipe.charts, "valid/blank_share": None}
    _inherited_tokens: dict[str, Any] | None = None
    _inherits_weights = False
    _train_seconds = 0.0
    _style: dict[str, Any] | None = None

    @classmethod
    def overrides_for_pretrained(cls, files: ModelFiles) -> list[str]:
        if files.config().get("model_type") not in hub.ctc_types():
            return []
        if not any(map(files.find, hub_vocabulary.FILES)):
            raise InputError(
                f"{files.name} has no vocabulary, so it cannot transcribe yet. Fine-tune it with "
                "recipe=asr_ctc model=wav2vec2."
            )
        return ["model=wav2vec2", f"{hub.KEY}={files.name}", "model.head=own"]

    @cached_property
    def encoder(self) -> Encoder:
        return self.config.model.encoder(self.config.features, self.assets)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._stored_tokens())

    @cached_property
    def search(self) -> Search:
        decoding = self.config.decoding.model_copy(update={"lm": self._language_model()})
        return BeamSearch(decoding, self.tokenizer) if decoding.beam or decoding.lm else greedy

    def inherit_from_run(self, config: Mapping[str, Any], assets: Mapping[str, Any]) -> None:
        if "tokenizer" not in assets or "vocab_size" not in config.get("tokenizer", {}):
            return  # it is of another recipe
        self._inherited_tokens = inherited_tokens(self.config, config, assets["tokenizer"])
        earlier, now = config["model"], self.config.to_values()["model"]
        is_same = all(earlier.get(key) == now.get(key) for key in ("pretrained", "language"))
        if "encoder" in assets and is_same:  # so the original checkpoint is not needed
            self.assets["encoder"], self._inherits_weights = assets["encoder"], True

    def dataset(self, split: SplitName) -> Dataset | None:
        utterances = self._read(split)
        if split == "valid" and self._train_seconds:
            held_out = self._train_seconds * self.config.data.valid_share
            seconds = float(utterances.seconds.sum()) if utterances else held_out
            plan.choose_validation(self.config, self._train_seconds, seconds)
        if not utterances:
            return None
        self._transcripts(utterances, split).refuse_or_warn()
        if split == "train":
            self.assets["long_seconds"] = float(np.quantile(utterances.seconds, 0.98))
            _ = self.search  # a bad language model should fail now, not at the first validation
        is_train = split == "train"
        dataset = CtcDataset(utterances, self.tokenizer, self.encoder, self.config, is_train)
        if is_train:
            self.check_augmentation(dataset)
        return dataset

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
        if self._inherits_weights:
            return None
        return self.encoder.pretrained(bool(self._vocabulary.of_head))

    def lr_after_collapse(self, lr: float) -> float:
        """The usual rate if this one is far from it, be it too high or too low."""
        usual = plan.usual_lr(self.config)
        return usual if usual and not usual / 4 < lr < 2 * usual else super().lr_after_collapse(lr)

    def row_labels(self) -> dict[str, list[str]]:
        return dict.fromkeys(["output.weight", "output.bias"], self.tokenizer.labels)

    def losses(self, model: nn.Module, batch: Batch) -> Losses:
        logits, frames, ctc = self._view(model, batch, "")
        values = ctc.values
        if "second_kept_frames" in batch.tensors:
            second, _, its_ctc = self._view(model, batch, "second_")
            penalty = disagreement(logits, second, frames).masked_fill(ctc.zeroed, 0)
            values = (values + its_ctc.values) / 2 + self.config.consistency * penalty
        blanks = ((logits.argmax(-1) == BLANK) & length_mask(frames, logits.shape[1])).sum(1)
        outputs = {"logits": logits, "frames": frames}
        return Losses(values, ctc.zeroed, {"blank_share": blanks / frames}, outputs=outputs)

    def hypotheses(
        self, model: nn.Module, batch: Batch, outputs: Mapping[str, Tensor]
    ) -> list[str]:
        if "logits" in outputs:
            logits, frames = outputs["logits"], outputs["frames"]
        else:  # a subclass's `losses` has not passed them on
            logits, frames = model(batch["audio"], batch["samples"])
        return list(map(self._text, logits.float().cpu(), frames.tolist()))

    def score(self, records: list[dict[str, Any]]) -> Scores:
        if (scores := super().score(records)).is_empty:
            log.warning("The model emits only blanks. That is normal only early in a run.")
        return scores

    def transcribe(self, model: nn.Module, audio: Recording) -> Iterator[Word]:
        rate, device = self.config.features.sample_rate, next(model.parameters()).device
        period = self.encoder.stride / rate

        def forward(start: int, count: int | None) -> Tensor:
            samples = audio.read(start * period, count and count * period, rate).to(device)
            logits, frames = model(samples[None], torch.tensor([len(samples)], device=device))
            if not logits.isfinite().all():
                raise InputError(
                    f"The model's output for {audio.name} is not finite. Check its samples."
                )
            return logits[0, : int(frames)].float().log_softmax(-1).cpu()

        window = self.config.decoding.window_seconds or self.encoder.window_seconds
        window = window or float(np.clip(self.assets["long_seconds"], *_WINDOW_SECONDS))
        parts = stitched(forward, int(audio.seconds / period), round(window / period))
        for first, log_probs in passages(parts, self.tokenizer):
            for text, *frames in words_of(self.search(log_probs), self.tokenizer):
                times = (min((first + frame) * period, audio.seconds) for frame in frames)
                yield Word(text, *(round(time, 3) for time in times))

    def signature(self) -> Signature | None:
        if isinstance(self.encoder, FeatureEncoder):  # its feature extractor cannot be traced
            return None
        rate, examples = self.config.features.sample_rate, []
        speech = example_speech(rate)
        for lengths in _EXAMPLE_SECONDS:
            clips = [speech[row * rate :][: int(s * rate)] for row, s in enumerate(lengths)]
            samples = torch.tensor([len(clip) for clip in clips])
            examples.append({"audio": pad_sequence(clips, True), "samples": samples})
        dynamic = {"audio": {0: "batch", 1: "length"}, "samples": {0: "batch"}}
        return Signature(examples, dynamic, ["logits", "frames"])

    def prepare_export(self, config: dict[str, Any], assets: dict[str, Any]) -> None:
        """The export holds all of these files."""
        for section, key in (("decoding", "lm"), ("tokenizer", "file")):
            config[section][key] = config[section][key] and _without_folder(config[section][key])
        if (
            "encoder" in assets
            and Path(name := config["model"].get("pretrained", "")).is_absolute()
        ):
            config["model"]["pretrained"] = _without_folder(name)

    def export_files(self, out: Path) -> None:
        super().export_files(out)
        if source := self._language_model():
            shutil.copyfile(
                source, out / _exported_lm_name(_without_folder(self.config.decoding.lm))
            )

    def export_as(self, file_format: str, tensors: Mapping[str, Tensor], out: Path) -> None:
        if not isinstance(self.encoder, HubEncoder):
            raise InputError(
                "transformers has no class for this model: only model=wav2vec2 has --format "
                "transformers. Use --format onnx or safetensors."
            )
        if self.config.decoding.beam or self.config.decoding.lm:
            log.warning("transformers decodes greedily, and not as decoding.* says.")
        (model := self.build_model()).load_state_dict(tensors)
        dtype = torch.float16 if self.config.trainer.precision == "fp16" else torch.float32
        save_for_transformers(self.encoder, model, self.tokenizer, dtype, out)

    def _language_model(self) -> Path | None:
        if (named := self.config.decoding.lm) is None:
            return None
        if (
            self.loaded_from
            and (exported := self.loaded_from / _exported_lm_name(str(named))).is_file()
        ):
            return exported
        if not named.exists():
            raise InputError(
                f"There is no language model {named}. Set decoding.lm to where it is, or to null."
            )
        return named

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.config, self.encoder, self._inherited_tokens)

    def _stored_tokens(self) -> dict[str, Any]:
        """Empty until the training text is read, if they are learnt from it."""
        return self.assets.get("tokenizer") or self._vocabulary.given or {}

    def _read(self, split: SplitName, problems: Problems | None = None) -> Utterances | None:
        """With the case and punctuation that the model's tokens can write."""
        text, is_new = self.config.text, "tokenizer" not in self.assets and self._style is None
        if is_new:
            self._style = style_of(self._stored_tokens(), text)
        style = self._style or self._stored_tokens()
        found = self.read_utterances(split, problems, styled(text, style))
        if is_new and found and needs_turkic_case(found, text, style):
            style["turkic"] = True
            found = self.read_utterances(split, problems and Problems(True), styled(text, style))
        return found

    def _transcripts(self, utterances: Utterances, split: SplitName) -> Transcripts:
        is_training = split == "train" and self.loaded_from is None
        if is_training and not self._train_seconds:
            self._plan(utterances)
        if "tokenizer" not in self.assets:
            tokens, is_new = self._vocabulary.for_text(utterances, is_training)
            self.assets["tokenizer"] = tokens | (self._style or {})
            if is_training:
                choose_rates(self.config, is_new)
        stored = self.assets["tokenizer"]
        return Transcripts(utterances, split, self.tokenizer, self.encoder, self.config, stored)

    def _view(self, model: nn.Module, batch: Batch, view: str) -> tuple[Tensor, Tensor, CtcLosses]:
        masks = (batch.tensors.get(f"{view}kept_{name}") for name in ("frames", "bins"))
        warps = {name: batch[name] for name in {"warped_bins", "distortion"} & batch.tensors.keys()}
        logits, frames = model(batch["audio"], batch["samples"], *masks, **warps)
        targets = batch["frames"], batch["tokens"], batch["token_counts"]
        return logits, frames, ctc_loss(logits, *targets, self.config.stability)

    def _plan(self, train: Utterances) -> None:
        self._train_seconds = float(train.seconds.sum())
        plan.choose_for_training(self.config, train, self._stored_tokens().get("kind"))
        if isinstance(self.config.model, ConformerConfig):
            vars(self).pop("encoder", None)  # its stride may have changed

    def _text(self, logits: Tensor, frames: int) -> str:
        path = self.search(logits[:frames].log_softmax(-1).nan_to_num())
        return " ".join(word.text for word in words_of(path, self.tokenizer))


def _without_folder(path: Any) -> str:
    return f"/{Path(path).name}"


def _exported_lm_name(named: str) -> str:
    """Depends on `decoding.lm`, so that setting another path overrides the exported copy."""
    return f"lm-{zlib.crc32(os.fsencode(named)):08x}.arpa{'.gz' * named.endswith('.gz')}"
