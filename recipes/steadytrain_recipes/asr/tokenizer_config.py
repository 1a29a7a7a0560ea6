"""Choose the tokens: learn them from the training text, or add to those that a model has."""

import base64
import io
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

import sentencepiece
from pydantic import PositiveInt

from steadytrain import InputError, Section
from steadytrain.data import Utterances
from steadytrain.fields import AbsolutePath
from steadytrain_recipes.asr.tokenizer_files import read_tokenizer
from steadytrain_recipes.asr.tokenizers import BLANK, load_tokenizer

# `auto` takes words only for a small, closed vocabulary, such as digits or commands.
_MOST_WORDS = 200
_MOST_UNSEEN_SHARE = 0.01
_MOST_SENTENCES = 50_000  # that SentencePiece learns from


class TokenizerConfig(Section):
    kind: Literal["auto", "char", "word", "sentencepiece"] = "auto"
    """What a token is. `auto` takes words if the training text has at most 200 distinct words, and
    those seen once make up at most 1% of it. Otherwise it takes characters or, in `asr_ctc`
    with enough speech, subwords."""
    vocab_size: PositiveInt = 256
    """The most pieces that SentencePiece may use."""
    file: AbsolutePath | None = None
    """Your own tokenizer: a SentencePiece `.model`, a `tokenizer.json`, or a list of characters or
    words. It is used as it is, and stored with the weights."""

    def keeps(self, earlier: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
        """Whether these keys allow the `stored` tokenizer of a run whose keys were `earlier`."""
        if (self.file and str(self.file)) != earlier.get("file"):
            return False
        is_as_large = self.vocab_size == earlier["vocab_size"] or stored["kind"] != "sentencepiece"
        return self.kind in ("auto", stored["kind"]) and is_as_large

    def kind_for(self, utterances: Utterances) -> str:
        if self.kind != "auto":
            return self.kind
        return "word" if _is_closed(utterances.words(_MOST_WORDS)) else "char"

    def fit(self, utterances: Utterances) -> dict[str, Any]:
        """Read `file`, or learn tokens from the text. Returns JSON values for `load_tokenizer`."""
        if self.file:
            return read_tokenizer(self.file)
        kind = self.kind_for(utterances)
        words = utterances.words(math.inf if kind == "word" else _MOST_WORDS)
        if not words:
            raise InputError("Every training transcript is empty. Give each utterance its text.")
        if kind == "word":
            return {"kind": "word", "tokens": sorted(words)}
        characters = utterances.characters() | {" "}
        if kind == "sentencepiece":
            model = _train_pieces(utterances, characters, self.vocab_size)
            return {"kind": kind, "model": model}
        return {"kind": "char", "tokens": sorted(characters)}


def extend_tokens(
    stored: dict[str, Any], utterances: Utterances
) -> tuple[dict[str, Any], list[str]]:
    """Add the characters or words that these transcripts need. Also returns what was added."""
    tokenizer = load_tokenizer(stored)
    parts = utterances.words() if tokenizer.by_words else utterances.characters()
    if not (added := sorted({lacking for part in parts for lacking in tokenizer.encode(part)[1]})):
        return stored, []
    key = "tokens" if "tokens" in stored else "added"
    return stored | {key: [*stored.get(key, ()), *added]}, added


def _is_closed(words: Counter[str]) -> bool:
    # The share of words seen once estimates how often new speech holds an unseen one (Good-Turing).
    seen_once = sum(count == 1 for count in words.values())
    return len(words) <= _MOST_WORDS and seen_once <= _MOST_UNSEEN_SHARE * words.total()


def _train_pieces(utterances: Utterances, characters: set[str], vocab_size: int) -> str:
    needed, count = len(characters) + 1, len(utterances)
    if vocab_size < needed:
        raise InputError(
            f"tokenizer.vocab_size={vocab_size} is too small: the text's characters need {needed}."
        )
    model = io.BytesIO()
    rare = sorted(characters - {" "}) if count >= _MOST_SENTENCES else []
    spread = (utterances[n].text for n in range(0, count, count // _MOST_SENTENCES + 1))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*spread, *rare]),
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
