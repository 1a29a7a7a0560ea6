"""Character, word and SentencePiece tokens. Token 0 is always the CTC blank."""

import base64
import io
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

import sentencepiece
from pydantic import PositiveInt

from steadytrain import InputError, Section
from steadytrain.data import Utterances

BLANK = 0
# `auto` takes words only for a small, closed vocabulary, such as digits or commands.
_MOST_WORDS = 200
_MOST_UNSEEN_SHARE = 0.01
_MOST_SENTENCES = 50_000  # that SentencePiece learns from


class TokenizerConfig(Section):
    kind: Literal["auto", "char", "word", "sentencepiece"] = "auto"
    """`auto`: words for a small, closed vocabulary, and characters otherwise."""
    vocab_size: PositiveInt = 256
    """The most pieces that SentencePiece may use."""

    def fit(self, utterances: Utterances) -> dict[str, Any]:
        """The JSON values from which `load_tokenizer` makes the tokenizer."""
        words = utterances.words(math.inf if self.kind == "word" else _MOST_WORDS)
        if not words:
            raise InputError("Every training transcript is empty. Give each utterance its text.")
        if self.kind == "word" or (self.kind == "auto" and _is_closed(words)):
            return {"kind": "word", "tokens": sorted(words)}
        characters = utterances.characters() | {" "}
        if self.kind == "sentencepiece":
            model = _train_pieces(utterances.texts(), characters, self.vocab_size)
            return {"kind": self.kind, "model": model}
        return {"kind": "char", "tokens": sorted(characters)}


class Tokenizer(ABC):
    labels: list[str]
    """What each class of the output layer writes: nothing for the blank. Spaces part words."""
    by_words = False
    spells_spaces = False
    """Whether a token of its own stands between words."""

    @property
    def classes(self) -> int:
        return len(self.labels)

    @abstractmethod
    def encode(self, text: str) -> tuple[list[int], list[str]]:
        """The token ids, and the parts of the text that have no token."""


def load_tokenizer(stored: dict[str, Any]) -> Tokenizer:
    if stored["kind"] == "sentencepiece":
        return _Pieces(base64.b64decode(stored["model"]))
    return _Table(stored["tokens"], " " if stored["kind"] == "word" else "")


class _Table(Tokenizer):
    def __init__(self, tokens: list[str], separator: str) -> None:
        self._ids = {token: number for number, token in enumerate(tokens, 1)}
        self.labels = ["", *(separator + token for token in tokens)]
        self.by_words, self.spells_spaces = bool(separator), " " in tokens

    def encode(self, text: str) -> tuple[list[int], list[str]]:
        parts = text.split() if self.by_words else text
        known = [self._ids[part] for part in parts if part in self._ids]
        return known, [part for part in parts if part not in self._ids]


class _Pieces(Tokenizer):
    """The blank takes the id of SentencePiece's unknown piece, which is never a target."""

    def __init__(self, model: bytes) -> None:
        self._model = sentencepiece.SentencePieceProcessor(model_proto=model)
        pieces = map(self._model.id_to_piece, range(1, self._model.get_piece_size()))
        self.labels = ["", *(piece.replace("\u2581", " ") for piece in pieces)]

    def encode(self, text: str) -> tuple[list[int], list[str]]:
        ids = self._model.encode(text)
        if BLANK not in ids:
            return ids, []
        pieces = zip(ids, self._model.encode(text, out_type=str), strict=True)
        return [i for i in ids if i != BLANK], [piece for i, piece in pieces if i == BLANK]


def _is_closed(words: Counter[str]) -> bool:
    # The share of words seen once estimates how often new speech holds an unseen one (Good-Turing).
    seen_once = sum(count == 1 for count in words.values())
    return len(words) <= _MOST_WORDS and seen_once <= _MOST_UNSEEN_SHARE * words.total()


def _train_pieces(texts: Iterable[str], characters: set[str], vocab_size: int) -> str:
    needed, sentences = len(characters) + 1, list(texts)
    if vocab_size < needed:
        raise InputError(
            f"tokenizer.vocab_size={vocab_size} is too small: the text's characters need {needed}."
        )
    model = io.BytesIO()
    rare = sorted(characters - {" "}) if len(sentences) >= _MOST_SENTENCES else []
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*sentences[:: len(sentences) // _MOST_SENTENCES + 1], *rare]),
        model_writer=model,
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        max_sentence_length=1 << 22,
        unk_id=BLANK,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return base64.b64encode(model.getvalue()).decode()
