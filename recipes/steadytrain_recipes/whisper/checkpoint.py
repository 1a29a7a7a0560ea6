"""All of a Whisper checkpoint except its weights, in a form that a run can store."""

import hashlib
import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from steadytrain import InputError
from steadytrain.errors import import_extra, suggest
from steadytrain.pretrained import (
    ModelFiles,
    build_config,
    import_quietly,
    loading,
    pack_files,
    unpack_files,
)

KEY = "model.pretrained"
_ENGLISH_ONLY_VOCABULARY = 51_864
_OWN_CODES = {"jv": "jw", "fil": "tl", "nb": "no"}  # where Whisper departs from BCP 47


def library() -> Any:
    return import_quietly("transformers", "recipe=whisper")


def describe(name: str) -> dict[str, Any]:
    files = ModelFiles(KEY, name)
    if (kind := (config := files.config()).get("model_type")) != "whisper":
        raise InputError(
            f"{KEY} is a model of type {kind}. Use a Whisper or, for a CTC model, recipe=asr_ctc "
            "model=wav2vec2."
        )
    if not (files.find("tokenizer.json") or files.find("vocab.json")):
        raise InputError(f"{name} has no tokenizer. Save its base model's WhisperProcessor there.")
    with loading(KEY, name):
        tokenizer = library().WhisperTokenizer.from_pretrained(name)
        extractor = library().WhisperFeatureExtractor.from_pretrained(name)
        packed = pack_files(tokenizer, extractor, *filter(None, [files.find("normalizer.json")]))
    return {"config": config, "generation": files.json("generation_config.json"), "files": packed}


class Checkpoint:
    def __init__(self, described: dict[str, Any]) -> None:
        self.config, self.generation = described["config"], described["generation"]
        self.files = unpack_files(described["files"])
        tokenizers = import_extra("tokenizers", "transformers", "recipe=whisper")
        self._tokenizer = tokenizers.Tokenizer.from_str(self.files["tokenizer.json"].decode())
        self._tokenizer.no_padding(), self._tokenizer.no_truncation()
        self._tokenizer.post_processor = None
        added = self._tokenizer.get_added_tokens_decoder()
        self._marks = {
            t.content: i for i, t in added.items() if re.fullmatch(r"<\|.*\|>", t.content)
        }
        # In a transcript, "<|en|>" and "<|0.00|>" are only text. Times are not special until now.
        self._tokenizer.add_special_tokens(list(self._marks))
        self._tokenizer.encode_special_tokens = True
        self.start, self.end = self.mark("startoftranscript"), self.mark("endoftext")
        sizes = build_config(self.config)
        self.positions, self.frames = sizes.max_target_positions, sizes.max_source_positions
        self.no_timestamps = self.mark("notimestamps")
        self.times = range(self.no_timestamps + 1, self.no_timestamps + 2 + self.frames)
        """The token of each encoder frame's time. Empty if the model has none."""
        self.times = self.times if self.times.stop <= sizes.vocab_size else range(0)
        self.no_speech = self._marks.get("<|nospeech|>", self._marks.get("<|nocaptions|>"))
        self._not_text = {*self._marks.values(), *self.times}
        names = library().models.whisper.tokenization_whisper.TO_LANGUAGE_CODE
        self._codes = {code: code for code in names.values()} | names
        self.languages = {c: self.mark(c) for c in names.values() if f"<|{c}|>" in self._marks}
        """By code, each one's token. An English-only model has none."""
        is_multilingual = self.config.get("vocab_size") != _ENGLISH_ONLY_VOCABULARY
        if not self.generation.get("is_multilingual", is_multilingual):
            self.languages = {}

    @cached_property
    def extractor(self) -> Any:
        settings = json.loads(self.files["preprocessor_config.json"])
        return library().WhisperFeatureExtractor(**settings | {"dither": 0.0})

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.blake2b(repr([self.positions, self.files]).encode()).hexdigest()

    @property
    def sample_rate(self) -> int:
        return self.extractor.sampling_rate

    @property
    def seconds(self) -> float:
        """The length that all audio is padded to."""
        return self.extractor.n_samples / self.sample_rate

    @property
    def frame_samples(self) -> int:
        """The samples of one encoder frame, which is also the step of Whisper's times."""
        return self.extractor.n_samples // self.frames

    @property
    def frame_seconds(self) -> float:
        return self.frame_samples / self.sample_rate

    @property
    def most_tokens(self) -> int:
        """Of a transcript. The marks around it take the other positions."""
        return self.positions - len(self.prefix(0, "transcribe")) - 2

    def features(self, audio: Tensor) -> np.ndarray:
        """As (mel bins, frames), padded to Whisper's window."""
        with torch.autocast("cpu", enabled=False):
            found = self.extractor(
                audio.numpy(), sampling_rate=self.sample_rate, return_tensors="np"
            )
        return found.input_features[0]

    def mark(self, name: str) -> int:
        if f"<|{name}|>" not in self._marks:
            raise InputError(f"The tokenizer of {KEY} lacks <|{name}|>. Use Whisper's own.")
        return self._marks[f"<|{name}|>"]

    def language_code(self, name: str) -> str | None:
        """Of a name such as `pl`, `Polish`, `pol` or `pl-PL`. None if the model lacks it."""
        plain, known = name.lower().strip("<|>"), self.languages or ["en"]
        if (code := self._codes.get(plain)) is None:
            langcodes = import_extra("langcodes", "transformers", f"The language {name}")
            if langcodes.tag_is_valid(plain):
                tag = langcodes.Language.get(plain).prefer_macrolanguage().language
                code = _OWN_CODES.get(tag, tag)
        return code if code in known else None

    def similar_languages(self, name: str) -> str:
        """Advice for a name that `language_code` does not know."""
        return suggest(name.lower(), (n for n, c in self._codes.items() if c in self.languages))

    def prefix(self, language: int, task: str) -> list[int]:
        """The tokens before the first time, or before <|notimestamps|>. `language` is a token."""
        return [self.start, *([language, self.mark(task)] if self.languages else [])]

    def stored(self, key: Literal["language", "task"]) -> str | None:
        """Older checkpoints have it as a forced token."""
        forced = dict(self.generation.get("forced_decoder_ids") or ())
        token = forced.get(1 if key == "language" else 2) if self.languages else None
        names = self.languages if key == "language" else ("transcribe", "translate")
        as_token = (name for name in names if token and self._marks.get(f"<|{name}|>") == token)
        return self.generation.get(key) or next(as_token, None)

    def suppressed(self, key: str) -> list[int]:
        return self.generation.get(key, self.config.get(key)) or []

    def generation_settings(self, language: str | None, task: str) -> dict[str, Any]:
        """For generation_config.json. Older checkpoints lack the languages' tokens."""
        outdated = ("forced_decoder_ids", "language", "task", "_from_model_config")
        settings = {key: value for key, value in self.generation.items() if key not in outdated}
        settings |= {"decoder_start_token_id": self.start, "eos_token_id": self.end}
        settings |= {"pad_token_id": self.end, "max_length": self.positions}
        settings |= {
            "no_timestamps_token_id": self.no_timestamps,
            "return_timestamps": False,
        }
        settings["is_multilingual"] = bool(self.languages)
        if self.languages:
            settings["lang_to_id"] = {f"<|{code}|>": i for code, i in self.languages.items()}
            settings["task_to_id"] = {name: self.mark(name) for name in ("transcribe", "translate")}
            settings |= {"task": task} | ({"language": language} if language else {})
        return settings

    def encode(self, text: str) -> list[int]:
        """After a space, as Whisper writes, unless that is a token of its own, as in Chinese."""
        spaced = self._tokenizer.encode(f" {text}").ids
        return (
            spaced
            if self._tokenizer.decode(spaced[:1]) != " "
            else self._tokenizer.encode(text).ids
        )

    def text_tokens(self, generated: Iterable[int]) -> list[int]:
        """Without times or other marks."""
        return [token for token in generated if token not in self._not_text]

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens)
