"""Recognise a split from a folder name or a table value."""

from collections.abc import Iterable

from steadytrain.batching.dataset import split_named
from steadytrain.data.formats.tables.columns import words_in

EVAL = "eval"
"""Validation in Hugging Face and test in Kaldi, so it stands for whichever split is missing."""
UNKNOWN = "unknown"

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
