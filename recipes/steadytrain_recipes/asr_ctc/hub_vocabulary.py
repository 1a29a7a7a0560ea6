"""Read what each row of a published CTC head writes.

transformers' own tokenizer cannot tell: it forgets any word delimiter but `|` when it is loaded.
"""

import json
import unicodedata
from typing import Any

from steadytrain import InputError
from steadytrain.errors import abridge, suggest
from steadytrain.pretrained import ModelFiles
from steadytrain_recipes.asr import SPACES, subword_labels

FILES = ("vocab.json", "tokenizer.json", "vocab.txt", "tokenizer.model", "sentencepiece.bpe.model")


class _Unusable(Exception):
    """Why the head cannot be used, as the end of a sentence about the checkpoint."""


def read_vocabulary(
    files: ModelFiles, config: dict[str, Any], language: str | None
) -> dict[str, Any]:
    """`labels` has "" for the blank. If it is empty although there is a head, `fault` says why."""
    try:
        return _read(files, config, language)
    except _Unusable as fault:
        return {"labels": [], "fault": str(fault)}


def _read(files: ModelFiles, config: dict[str, Any], language: str | None) -> dict[str, Any]:
    settings = files.json("special_tokens_map.json")
    settings |= {k: v for k, v in files.json("tokenizer_config.json").items() if v is not None}
    ids, size = _ids(files, config, settings, language), config.get("vocab_size") or 0
    if "Phoneme" in settings.get("tokenizer_class", ""):
        raise _Unusable("writes phonemes, and not text")
    if not ids and (subwords := files.json("tokenizer.json")):
        labels = subword_labels(text := json.dumps(subwords), size)
        if any("\ufffd" in label for label in labels):
            raise _Unusable("has tokens that are parts of a character's bytes")
        labels[_blank({}, settings, config, size)] = ""
        return {"labels": labels, "subwords": text}
    if not ids:
        if other := next(filter(files.find, FILES[2:]), None):
            raise _Unusable(
                f"has its tokens in {other}, and only {' and '.join(FILES[:2])} are read"
            )
        return {"labels": []}
    if any(token.startswith("##") and token[2:] for token in ids):
        raise _Unusable("has WordPiece tokens in its vocab.json")
    if len(set(ids.values())) < len(ids):
        raise _Unusable("gives two tokens the same id in its vocab.json")
    size = max(ids.values()) + 1 if language else size
    stated = _content(settings.get("word_delimiter_token"))
    delimiter = next((token for token in (stated, *SPACES) if token in ids), None)
    if not language:
        added = settings.get("added_tokens_decoder", {}).items()
        ids = files.json("added_tokens.json") | {_content(t): int(n) for n, t in added} | ids
    if beyond := [t for t, row in ids.items() if len(t) == 1 and not 0 <= row < size]:
        raise _Unusable(f"has a head of {size} rows, and none for {abridge(map(repr, beyond))}")
    tokens = {row: token for token, row in ids.items()}
    labels = [tokens.get(row, f"<{row}>") for row in range(size)]
    labels = [" " if label == delimiter else label.replace("\u2581", " ") for label in labels]
    labels = [unicodedata.normalize("NFC", label) for label in labels]
    labels = [label.lower() for label in labels] if settings.get("do_lower_case") else labels
    labels[_blank(ids, settings, config, size)] = ""
    # Rows are matched by their labels, so a repeated one gets a name that no text has.
    firsts = {label: row for row, label in reversed(list(enumerate(labels)))}
    return {"labels": [t if firsts[t] == row else f"<{row}>" for row, t in enumerate(labels)]}


def _ids(
    files: ModelFiles, config: dict[str, Any], settings: dict[str, Any], language: str | None
) -> dict[str, int]:
    ids: Any = files.json("vocab.json")
    if isinstance(ids, list):
        ids = {str(token): row for row, token in enumerate(ids)}
    languages = [key for key, value in ids.items() if isinstance(value, dict)]
    if language and not (languages and config.get("adapter_attn_dim")):
        raise InputError(f"{files.name} has no language adapters. Remove model.language.")
    if language and language not in languages:
        raise InputError(
            f"{files.name} has no adapter for model.language={language}. For a new language, "
            f"start from a related one. {suggest(language, languages)}"
        )
    if languages:
        chosen = language or settings.get("target_lang") or (len(languages) == 1 and languages[0])
        if chosen not in languages:
            raise _Unusable(f"needs model.language to pick a vocabulary ({abridge(languages, 5)})")
        ids = ids[chosen]
    if not all(type(row) is int for row in ids.values()):
        raise _Unusable("has a vocab.json whose ids are not all whole numbers")
    return ids


def _blank(ids: dict[str, int], settings: dict[str, Any], config: dict[str, Any], size: int) -> int:
    """The tokenizer's pad token is the blank in decoding, and some configs disagree with it."""
    rows = ids.get(_content(settings.get("pad_token"))), config.get("pad_token_id")
    for row in (*rows, ids.get("<pad>"), ids.get("[PAD]")):
        if row is not None and 0 <= row < size:
            return row
    raise _Unusable("names no pad token among its head's rows, so its blank is not known")


def _content(token: Any) -> str:
    """Older files hold a token as an object."""
    return str(token.get("content") if isinstance(token, dict) else token)
