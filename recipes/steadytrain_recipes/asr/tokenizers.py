"""Character, word and subword tokens. Class 0 is always the blank of CTC or a transducer."""

import base64
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import sentencepiece

from steadytrain.errors import import_extra

BLANK = 0
SPACES = ("|", " ", "\u2581", "<space>")
"""What vocabularies call the space between words, from the most usual."""


class Tokenizer(ABC):
    labels: list[str]
    """What each class of the output layer writes: nothing for the blank. Spaces part words."""
    by_words = False
    spells_spaces = False
    """Whether a token of its own stands between words."""
    blank_in_file = BLANK
    """The blank's id in the file that the tokens came from."""

    @property
    def classes(self) -> int:
        return len(self.labels)

    @abstractmethod
    def encode(self, text: str) -> tuple[list[int], list[str]]:
        """The token ids, and the parts of the text that have no token."""

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join("".join(self.labels[token] for token in ids).split())


def load_tokenizer(stored: dict[str, Any]) -> Tokenizer:
    """Make the tokenizer from the values that `TokenizerConfig.fit` returned."""
    if stored["kind"] == "sentencepiece":
        return _Pieces(base64.b64decode(stored["model"]), stored.get("added", []))
    if stored["kind"] == "subwords":
        return Subwords(stored["json"], stored["size"], stored["blank"], stored.get("added", []))
    return _Table(stored["tokens"], " " if stored["kind"] == "word" else "")


class _Table(Tokenizer):
    def __init__(self, tokens: list[str], separator: str) -> None:
        self._ids = {token: number for number, token in enumerate(tokens, 1)}
        self.labels = ["", *(separator + token for token in tokens)]
        self.by_words, self.spells_spaces = bool(separator), " " in tokens
        # A published vocabulary may have pairs such as "ch", or pieces. Its marks are never text.
        longer = [t for t in tokens if len(t) > 1 and not re.fullmatch(r"[<\[].*[>\]]", t)]
        longer = [] if self.by_words else sorted(longer, key=len, reverse=True)
        self._longest = longer and re.compile("|".join([*map(re.escape, longer), "."]))
        self._opening = " " * any(token.startswith(" ") for token in longer)

    def encode(self, text: str) -> tuple[list[int], list[str]]:
        parts: Sequence[str] = text.split() if self.by_words else text
        if self._longest and text:
            parts = self._longest.findall(self._opening + text)
        known = [self._ids[part] for part in parts if part in self._ids]
        return known, [part for part in parts if part not in self._ids]


class _WithAddedCharacters(Tokenizer):
    """A library's tokenizer. What it has no token for is spelt with added characters."""

    def __init__(self, labels: Sequence[str], blank: int, added: Sequence[str]) -> None:
        """`labels` are by the library's ids, of which `blank` is never a target."""
        self.labels, self._blank = ["", *labels[:blank], *labels[blank + 1 :], *added], blank
        self._added = {character: n for n, character in enumerate(added, len(labels))}

    @abstractmethod
    def _split(self, text: str) -> Iterable[int | str]:
        """The library's ids, and the text itself where it has none."""

    def encode(self, text: str) -> tuple[list[int], list[str]]:
        ids, missing = [], []
        for part in self._split(text):
            if isinstance(part, int):
                ids.append(part + (part < self._blank))
            else:
                ids += [self._added[c] for c in part if c in self._added]
                missing += [c for c in part if c not in self._added and not c.isspace()]
        return ids, missing


class _Pieces(_WithAddedCharacters):
    """The blank takes the place of SentencePiece's unknown piece."""

    def __init__(self, proto: bytes, added: Sequence[str]) -> None:
        self._model = model = sentencepiece.SentencePieceProcessor(model_proto=proto)
        pieces = map(model.id_to_piece, range(model.get_piece_size()))
        super().__init__([piece.replace("\u2581", " ") for piece in pieces], model.unk_id(), added)

    def _split(self, text: str) -> Iterable[int | str]:
        if self._blank not in (ids := self._model.encode(text)):
            return ids
        pieces = zip(ids, self._model.encode(text, out_type=str), strict=True)
        return [piece if i == self._blank else i for i, piece in pieces]


class Subwords(_WithAddedCharacters):
    """From a tokenizer.json, such as Parakeet's."""

    def __init__(self, text: str, size: int, blank: int, added: Sequence[str]) -> None:
        self._text, self._model, self.blank_in_file = text, _from_json(text), blank
        marks = self._model.get_added_tokens_decoder()
        self._marks = {number for number, token in marks.items() if token.special}
        self._marks |= {self._model.token_to_id(name) for name in ("<unk>", "[UNK]")}
        super().__init__(subword_labels(text, size), blank, added)

    def library_copy(self) -> Any:
        return _from_json(self._text)

    def _split(self, text: str) -> Iterable[int | str]:
        found = self._model.encode(text, add_special_tokens=False)
        pairs = zip(found.ids, found.offsets, strict=True)
        return [text[start:end] if i in self._marks else i for i, (start, end) in pairs]


def subword_labels(text: str, size: int) -> list[str]:
    """What each id of a tokenizer.json adds to the text before it."""
    model = _from_json(text)
    before = model.encode("a", add_special_tokens=False).ids

    def decoded(ids: list[int]) -> str:
        return model.decode(ids, skip_special_tokens=False)

    return [decoded([*before, n])[len(decoded(before)) :] or f"<{n}>" for n in range(size)]


def _from_json(text: str) -> Any:
    model = import_extra("tokenizers", "transformers", "A tokenizer.json").Tokenizer.from_str(text)
    model.no_padding(), model.no_truncation()
    return model
