"""Samples that turn out unreadable once training has started, and the limit on them."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from steadytrain.batching.order import Split
from steadytrain.errors import InputError


def too_many_unreadable(
    problems: list[str], samples: int, limit: int, split: str
) -> InputError | None:
    if len(problems) <= min(limit, samples // 2):
        return None
    rule = f"data.max_unreadable={limit}" if len(problems) > limit else "half"
    return InputError(
        f"In the {split} split, {len(problems)} of {samples} samples turned out unreadable, which "
        f"is over {rule}. The last: {problems[-1]}"
    )


class UnreadableSamples:
    """Of the training split."""

    def __init__(self, split: Split, limit: int) -> None:
        self._samples, self._limit = len(split.indices), limit
        self._problems: list[str] = []

    def add(self, by_rank: Iterable[list[str]]) -> list[str]:
        """Returns those that are new."""
        new = [p for p in dict.fromkeys(chain(*by_rank)) if p not in self._problems]
        self._problems += new
        return new

    def take_error(self) -> InputError | None:
        """If there are too many. A resumed run then gets a fresh allowance."""
        if error := too_many_unreadable(self._problems, self._samples, self._limit, "train"):
            self._problems = []
        return error

    def state_dict(self) -> dict[str, Any]:
        return {"problems": self._problems}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._problems = state["problems"]
