"""Recognise a split from the name of a file or a folder, or from a table's value."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from steadytrain.batching.dataset import SplitName
from steadytrain.data.formats.tables.columns import words_in
from steadytrain.errors import abridge

log = logging.getLogger(__name__)

EVAL = "eval"
"""Validation in Hugging Face and test in Kaldi, so it stands for whichever split is missing."""
UNKNOWN = "unknown"

_SPLIT_OF = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "val", "validation", "dev"], "valid"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}
_EVAL_WORDS = {"eval", "evaluation"}
_NEGATIONS = {"no", "not", "non", "un", "held", "heldout", "holdout", "exclude", "excluded"}
_QUALIFIERS = {"set", "data", "dataset", "split", "clean", "other", "public", "private"}
_QUALIFIERS |= {"image", "images", "img", "imgs", "audio", "wav", "wavs", "clips", "files"}
_UNCLEAR_SPLITS = {"holdout", "heldout", "unseen", "blind", "trn", "tst", "tr", "tt", "trainval"}


def split_kind(name: str) -> str:
    """Maps a name such as train-clean-100 to train, valid, test, `EVAL` or `UNKNOWN`."""
    words = set(words_in(name))
    kinds = {kind for word in words if (kind := split_named(word))}
    if words & _EVAL_WORDS and kinds <= {"train"}:
        kinds.add(EVAL)
    return kinds.pop() if len(kinds) == 1 and not words & _NEGATIONS else UNKNOWN


def hints_at_split(name: str) -> bool:
    """Whether the name suggests that there are splits, though it is too unclear to read as one."""
    return _subject(name) in _UNCLEAR_SPLITS


def are_splits_of_one_corpus(names: Iterable[str]) -> bool:
    """True for seg_train and seg_test, but not for the classes freight_train and test_tube."""
    kinds: dict[str, set[str]] = {}
    for name in names:
        kinds.setdefault(_subject(name), set()).add(split_kind(name))
    return any(len(found - {UNKNOWN}) > 1 for found in kinds.values())


def _subject(name: str) -> str:
    words = (word for word in words_in(name) if not (split_named(word) or word in _EVAL_WORDS))
    return "".join(word for word in words if word not in _QUALIFIERS)


def splits_named_in(name: str) -> set[str]:
    """As in train-clean-100, or cuts_dev.jsonl."""
    words = re.findall(r"t10k|[a-z]+", name.lower())
    return {_SPLIT_OF[word] for word in words if word in _SPLIT_OF}


def split_named(name: str) -> str | None:
    return _SPLIT_OF.get(name.lower())


def split_of(path: Path, base: Path) -> tuple[str, tuple[str, ...]]:
    """By the first name below `base` that names one, and the folders above that name."""
    names = path.parts[len(base.parts) :]
    for depth, name in enumerate(names):
        if (kind := split_kind(name)) != UNKNOWN:
            return kind, names[:depth]
    return UNKNOWN, ()


def named_for(paths: Sequence[Path], base: Path, split: SplitName, required: bool) -> list[Path]:
    """Those whose names say `split`. A required split may fall back on those that name none."""
    kinds = [split_of(path, base)[0] for path in paths]
    has_eval = split == "test" or (split == "valid" and (required or "test" in kinds))
    wanted = [split, *[EVAL] * has_eval, *[UNKNOWN] * required]
    chosen = next((kind for kind in wanted if kind in kinds), None)
    unnamed = [str(path) for path, kind in zip(paths, kinds, strict=True) if kind == UNKNOWN]
    if unnamed and chosen == "train":
        log.warning("These are named for no split, and are not used: %s", abridge(unnamed))
    return [path for path, kind in zip(paths, kinds, strict=True) if kind == chosen]
