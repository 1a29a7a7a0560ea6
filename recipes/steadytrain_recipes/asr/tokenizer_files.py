"""Read a tokenizer of the user's own."""

import base64
import json
import re
from pathlib import Path
from typing import Any

import sentencepiece

from steadytrain import InputError
from steadytrain.data import numbered_lines
from steadytrain.errors import abridge, import_extra
from steadytrain_recipes.asr.tokenizers import SPACES

_BLANKS_AND_MARKS = re.compile(r"[<\[](blank|blk|eps|pad|unk|s|/s|bos|eos|sos/eos)[>\]]|#\d+", re.I)
_MOST_BYTES = 2**25


def read_tokenizer(file: Path) -> dict[str, Any]:
    """The JSON values from which `load_tokenizer` makes it."""
    if not file.is_file() or file.stat().st_size > _MOST_BYTES:
        raise _refusal(file, f"is not a file of up to {_MOST_BYTES // 2**20} MiB")
    if file.suffix == ".model":
        return _sentencepiece(file)
    lines = [line for _, line in numbered_lines(file)]
    if file.suffix != ".json":  # a token a line, perhaps with its id or count
        has_ids = sum(len(line.split()) > 1 for line in lines) > len(lines) / 2
        is_space = [has_ids and line.strip().isdecimal() for line in lines]  # only its id is left
        return _table(
            file, [" " if s else t.split()[0] for t, s in zip(lines, is_space, strict=True)]
        )
    try:
        values = json.loads("\n".join(lines))
    except ValueError as error:
        raise _refusal(file, f"is not JSON ({error})") from None
    if isinstance(values, dict) and isinstance(values.get("model"), dict):
        return _subwords(file, json.dumps(values, ensure_ascii=False))
    if isinstance(values, dict) and values and all(type(row) is dict for row in values.values()):
        if len(values) > 1:
            raise _refusal(file, f"has a vocabulary for each of {abridge(values, 3)}")
        (values,) = values.values()
    if isinstance(values, dict) and all(type(row) is int for row in values.values()):
        values = sorted(values, key=values.__getitem__)
    if not (isinstance(values, list) and all(isinstance(token, str) for token in values)):
        raise _refusal(file, "holds neither a list of tokens nor their ids")
    return _table(file, values)


def _sentencepiece(file: Path) -> dict[str, Any]:
    try:
        model = sentencepiece.SentencePieceProcessor(model_proto=(proto := file.read_bytes()))
        size = model.get_piece_size()
    except RuntimeError:
        size = 0
    if not size:
        raise _refusal(file, "is not a SentencePiece model")
    if any(map(model.is_byte, range(size))):
        raise _refusal(file, "has byte tokens, and each token has to be whole characters")
    return {"kind": "sentencepiece", "model": base64.b64encode(proto).decode()}


def _subwords(file: Path, text: str) -> dict[str, Any]:
    library = import_extra("tokenizers", "transformers", f"tokenizer.file={file}")
    try:
        tokenizer = library.Tokenizer.from_str(text)
    except Exception as error:  # the library raises no class of its own
        raise _refusal(file, f"cannot be read by the tokenizers library ({error})") from None
    size = tokenizer.get_vocab_size()
    if any("\ufffd" in tokenizer.decode([token]) for token in range(size)):
        raise _refusal(file, "has byte tokens, and each token has to be whole characters")
    return {"kind": "subwords", "json": text, "size": size + 1, "blank": size}


def _table(file: Path, tokens: list[str]) -> dict[str, Any]:
    space = next((token for token in (*SPACES[1:], "|") if token in tokens), None)
    tokens = [" " if token == space else token for token in tokens]
    tokens = [t for t in dict.fromkeys(tokens) if t and not _BLANKS_AND_MARKS.fullmatch(t)]
    if tokens and all(len(token) == 1 for token in tokens):
        return {"kind": "char", "tokens": list(dict.fromkeys([*tokens, " "]))}
    if not tokens or " " in tokens or any(token.startswith("\u2581") for token in tokens):
        longer = abridge((repr(token) for token in tokens if len(token) > 1), 3)
        raise _refusal(file, f"lists neither single characters nor whole words ({longer})")
    if any(token.startswith("##") for token in tokens):
        raise _refusal(file, "lists WordPiece tokens, but not the rules that split a word")
    return {"kind": "word", "tokens": [token.strip() for token in tokens]}


def _refusal(file: Path, fault: str) -> InputError:
    return InputError(
        f"{file} {fault}. Set tokenizer.file to a SentencePiece .model, a tokenizer.json, or a "
        "list of characters or words."
    )
