"""The Whisper recipe."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from steadytrain import FrozenBase, InputError, Losses, Pretrained, Word
from steadytrain.data import (
    Batch,
    Dataset,
    Inspection,
    Problems,
    Recording,
    SplitName,
    inspect_speech,
)
from steadytrain.errors import abridge
from steadytrain.nn import fast_inference, length_mask
from steadytrain.pretrained import (
    ModelFiles,
    build_config,
    fingerprint,
    quiet,
)
from steadytrain_recipes.asr import AsrRecipe
from steadytrain_recipes.whisper.checkpoint import KEY, Checkpoint, describe, library
from steadytrain_recipes.whisper.config import WhisperConfig
from steadytrain_recipes.whisper.dataset import DETECT, WhisperDataset, within_limits
from steadytrain_recipes.whisper.exporting import save_for_transformers
from steadytrain_recipes.whisper.generation import Generator, Opening, open_windows
from steadytrain_recipes.whisper.languages import AUTO, detect_language, stated_code, stated_codes
from steadytrain_recipes.whisper.transcription import Transcription

log = logging.getLogger(__name__)

_CLASS = "WhisperForConditionalGeneration"
_SUPPRESSED = ("suppress_tokens", "begin_suppress_tokens")
_SHORTEST_WINDOW = 10.0


class Whisper(AsrRecipe[WhisperConfig]):
    config_type = WhisperConfig
    export_formats = ("transformers",)
    export_reads_base = True
    _inherits_weights = _has_warned = False

    @classmethod
    def overrides_for_pretrained(cls, files: ModelFiles) -> list[str]:
        return [f"{KEY}={files.name}"] if files.config().get("model_type") == "whisper" else []

    @cached_property
    def checkpoint(self) -> Checkpoint:
        if "checkpoint" not in self.assets:
            self.assets["checkpoint"] = describe(self.config.model.pretrained)
        checkpoint = Checkpoint(self.assets["checkpoint"])
        if self.config.model.task == "translate" and not checkpoint.languages:
            raise InputError(f"{KEY} knows only English. Remove model.task, or use another.")
        return checkpoint

    @property
    def language(self) -> str | None:
        """The code for audio that states no language, or None to detect each utterance's."""
        checkpoint = self.checkpoint
        stored = self.assets.get("language") or checkpoint.stored("language")
        if (name := self.config.model.language or stored or AUTO) == AUTO:
            return None if checkpoint.languages else "en"
        if code := checkpoint.language_code(name):
            return code
        if not checkpoint.languages:
            raise InputError(f"{KEY} knows only English. Remove model.language, or use another.")
        raise InputError(
            f"{KEY} has no token for model.language={name}. For a new language, use a related "
            f"one's. {checkpoint.similar_languages(name)}"
        )

    @property
    def task(self) -> str:
        return self.config.model.task or self.checkpoint.stored("task") or "transcribe"

    def inherit_from_run(self, config: Mapping[str, Any], assets: Mapping[str, Any]) -> None:
        if "checkpoint" in assets and config["model"]["pretrained"] == self.config.model.pretrained:
            kept = ("checkpoint", "language", *_SUPPRESSED)
            self.assets |= {key: assets[key] for key in kept if key in assets}
            self._inherits_weights = True

    def dataset(self, split: SplitName) -> Dataset | None:
        if not (utterances := self.read_utterances(split)):
            return None
        problems, given = Problems(self.config.data.skip_bad_samples), self.config.model.language
        utterances, *seen = within_limits(utterances, split, self.checkpoint, problems)
        problems.refuse_or_warn()
        if not utterances:
            raise InputError(f"Every {split} utterance is too long for Whisper. Segment them.")
        codes = stated_codes(utterances, self.checkpoint, given)
        self._warn_if_overruled(codes.values())
        dataset = WhisperDataset(utterances, self.checkpoint, self.config, codes, split == "train")
        if split == "train" and self.loaded_from is None:
            self.check_augmentation(dataset)
            self.assets.pop("long_seconds", None)
            if not dataset.join_probability:  # the model will be at home only in such lengths
                self.assets["long_seconds"] = float(np.quantile(utterances.seconds, 0.98))
            # Whisper is kept from writing brackets and the like, unless these transcripts do.
            for (key, tokens), used in zip(self._suppressed().items(), seen, strict=True):
                self.assets[key] = [token for token in tokens if token not in used]
            self._choose_language(dataset, set(codes.values()))
        return dataset

    def inspect(self, split: SplitName) -> Inspection | None:
        problems = Problems(self.config.data.skip_bad_samples)
        if (utterances := self.read_utterances(split, problems)) is None:
            return None
        kept = within_limits(utterances, split, self.checkpoint, problems)[0]
        stated_codes(kept, self.checkpoint, self.config.model.language)
        return inspect_speech(kept, problems, split)

    def build_model(self) -> nn.Module:
        config = self.config.model
        _ = self.language, self._generator  # a bad language or prompt should be refused now
        sizes = build_config(self.checkpoint.config, config.dropout)
        if config.lora_rank:
            model, missing = self._files.load(_CLASS, config=sizes)
            if missing:
                raise InputError(f"{config.pretrained} lacks {min(missing)}. Use a whole model.")
            config.add_adapters(model)
        else:
            with quiet():
                model = getattr(library(), _CLASS)._from_config(sizes, dtype=torch.float32)
            model.model.encoder.embed_positions.requires_grad_(False)  # they are sinusoids
        model.generation_config = library().GenerationConfig()  # `generate` is told everything
        return model.train()

    def pretrained(self) -> Pretrained | None:
        if self.config.model.lora_rank or self._inherits_weights:
            return None
        model, missing = self._files.load(_CLASS)
        tensors = {name: t for name, t in model.state_dict().items() if name not in missing}
        return Pretrained(self.config.model.pretrained, tensors)

    def frozen_base(self) -> FrozenBase | None:
        if not self.config.model.lora_rank:
            return None
        return FrozenBase(self.config.model.pretrained, fingerprint(self._files.weight_files()))

    def losses(self, model: nn.Module, batch: Batch) -> Losses:
        tokens, features, checkpoint = batch["tokens"], batch["features"], self.checkpoint
        stated = batch.tensors.get("language", torch.full((len(batch),), DETECT))
        untimed = torch.full_like(tokens[:, 0], checkpoint.no_timestamps)
        tokens = torch.cat([batch.tensors.get("opening", untimed)[:, None], tokens], 1)
        opening, inputs = None, dict[str, Any](input_features=features)
        if self.language is None and (stated == DETECT).any():
            opening = open_windows(model, features, checkpoint)
            inputs = {"encoder_outputs": (opening.encoded,)}
        prefixes = self._prefixes(stated, opening, features.device)
        ids = torch.cat([prefixes, tokens[:, :-1]], 1)
        found = model(**inputs, decoder_input_ids=ids, use_cache=False)
        logits = found.logits[:, prefixes.shape[1] - 1 :].flatten(0, 1).float()
        values = functional.cross_entropy(logits, tokens.flatten(), reduction="none")
        real = length_mask(batch["token_counts"] + 1, tokens.shape[1])
        real = real & (tokens != checkpoint.no_timestamps)
        values = values.view_as(tokens).where(real, 0).sum(1)
        outputs = {"encoded": found.encoder_last_hidden_state, "prefixes": prefixes}
        return Losses(values, outputs=outputs)

    def hypotheses(
        self, model: nn.Module, batch: Batch, outputs: Mapping[str, Tensor]
    ) -> list[str]:
        if "encoded" not in outputs:  # a subclass's `losses` has not passed them on
            outputs = Whisper.losses(self, model, batch).outputs
        with fast_inference():
            beams = self.config.decoding.beam or 1
            rows = self._generator(model, outputs["encoded"], outputs["prefixes"], beams=beams)
        texts = (self.checkpoint.decode(self.checkpoint.text_tokens(row)) for row in rows)
        return [" ".join(text.split()) for text in texts]

    def transcribe(self, model: nn.Module, audio: Recording) -> Iterator[Word]:
        checkpoint, decoding = self.checkpoint, self.config.decoding
        code = stated_code(audio.language, audio.name, checkpoint, self.config.model.language)
        self._warn_if_overruled([code])
        stated = torch.tensor([checkpoint.languages.get(code or "", DETECT)])

        def prefixes(opening: Opening) -> Tensor:
            return self._prefixes(
                stated.repeat(len(opening.encoded)), opening, opening.encoded.device
            )

        usual, seconds = self.assets.get("long_seconds"), decoding.window_seconds
        if usual and audio.seconds > checkpoint.seconds:
            seconds = seconds or max(usual, _SHORTEST_WINDOW)
        is_timed = usual is None if decoding.timestamps is None else decoding.timestamps
        is_timed = is_timed and bool(checkpoint.times)
        transcription = Transcription(model, checkpoint, self._generator, prefixes, audio, is_timed)
        yield from transcription.words(seconds, decoding.beam)

    def prepare_export(self, config: dict[str, Any], assets: dict[str, Any]) -> None:
        if not self.frozen_base() and (base := Path(config["model"]["pretrained"])).is_absolute():
            config["model"]["pretrained"] = f"/{base.name}"

    def export_as(self, file_format: str, tensors: Mapping[str, Tensor], out: Path) -> None:
        model: Any = self.build_model()
        model.load_state_dict(tensors, strict=not self.config.model.lora_rank)
        generation = self.checkpoint.generation_settings(self.language, self.task)
        generation |= self._suppressed() | {"num_beams": self.config.decoding.beam or 1}
        dtype = torch.float16 if self.config.trainer.precision == "fp16" else torch.float32
        save_for_transformers(model, self.checkpoint, generation, dtype, out)

    @property
    def _files(self) -> ModelFiles:
        return ModelFiles(KEY, self.config.model.pretrained)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return json.loads(self.checkpoint.files.get("normalizer.json", "{}")) or super()._spellings

    def _suppressed(self) -> dict[str, list[int]]:
        return {key: self.assets.get(key, self.checkpoint.suppressed(key)) for key in _SUPPRESSED}

    @property
    def _generator(self) -> Generator:
        return Generator(self.checkpoint, self.config.decoding, self._suppressed())

    def _warn_if_overruled(self, codes: Iterable[str | None]) -> None:
        given, others = self.config.model.language, set(codes) - {None, self.language}
        if given and self.language and others and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Rows that state their language (%s) keep it, and model.language=%s is for the "
                "others. To use it for all, set data.ignore_columns to the language's column.",
                *(", ".join(sorted(map(str, others))), given),
            )

    def _choose_language(self, dataset: WhisperDataset, codes: set[str | None]) -> None:
        """For audio that states none, from the training data. `codes` are those that it states."""
        if stated := sorted(filter(None, codes)):
            self.assets["language"] = stated[0] if len(codes) == 1 else AUTO
            log.info("Languages that the rows state: %s.", abridge(stated, 20))
        elif not (self.language or self.config.model.language or "language" in self.assets):
            dataset.on_prepare = self._detect_language
            return
        dataset.has_one_language = self.language is not None
        log.info("Language: %s. Task: %s.", self.language or "each utterance's own", self.task)

    def _detect_language(self, dataset: WhisperDataset, device: torch.device) -> None:
        model = self._files.load(_CLASS)[0].to(device)
        self.assets["language"] = detect_language(model, dataset, self.checkpoint)
        dataset.has_one_language = self.language is not None

    def _prefixes(self, stated: Tensor, opening: Opening | None, device: torch.device) -> Tensor:
        """Each row's first tokens, with the language that it states, or else the run's."""
        checkpoint = self.checkpoint
        usual = checkpoint.languages.get(self.language or "", DETECT)
        rows = [checkpoint.prefix(usual if t == DETECT else t, self.task) for t in stated.tolist()]
        prefixes = torch.tensor(rows).to(device, non_blocking=True)
        if opening and checkpoint.languages:
            found = prefixes.new_tensor(list(checkpoint.languages.values()))
            prefixes = prefixes.where(prefixes != DETECT, found[opening.languages.argmax(1), None])
        return prefixes
