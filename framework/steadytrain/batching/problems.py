"""Problems in a corpus. Training stops on the serious ones, and `check` lists them all."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from steadytrain.errors import InputError, abridge

log = logging.getLogger(__name__)

LISTED_OF_A_KIND = 1000


class Problem(NamedTuple):
    source: str
    """The file, and the line where there is one."""
    kind: str
    message: str
    refuses: bool = False
    """Whether it stops training from starting."""

    def __str__(self) -> str:
        return f"{self.source}: {self.message}" if self.source else self.message


def bad_row(source: str, message: str) -> Problem:
    return Problem(source, "bad_row", message, refuses=True)


@dataclass
class Problems:
    skip_bad_samples: bool = False
    listed: list[Problem] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    refusals: int = 0
    notes: list[str] = field(default_factory=list)
    """Guesses that the user should see, such as a file's encoding."""

    def add(self, problem: Problem) -> None:
        self.counts[problem.kind] += 1
        self.refusals += problem.refuses
        if self.counts[problem.kind] <= LISTED_OF_A_KIND:
            self.listed.append(problem)

    def add_for_sample(self, problem: Problem) -> None:
        """Adds a problem that skipping the sample would fix."""
        if problem.refuses and self.skip_bad_samples:
            problem = problem._replace(message=f"{problem.message} It is skipped.", refuses=False)
        self.add(problem)

    def refuse_or_warn(self) -> None:
        for note in self.notes:
            log.warning("%s", note)
        if refused := [problem for problem in self.listed if problem.refuses]:
            first, *others = refused
            also = f" Also bad: {abridge(other.source for other in others)}." if others else ""
            raise InputError(
                f"{first}{also} 'steadytrain check' lists every problem, and "
                "data.skip_bad_samples=true skips bad samples."
            )
        for kind, count in self.counts.items():
            first, *others = (problem for problem in self.listed if problem.kind == kind)
            also = abridge((other.source for other in others[:3]), 3) + " ..." * (count > 4)
            log.warning("%s%s", first, f" The same, {count} in all: {also}" if others else "")


@dataclass
class Inspection:
    """What `steadytrain check` learns of a split."""

    samples: int = 0
    problems: Problems = field(default_factory=Problems)
    durations: list[float] | None = None
    classes: dict[str, int] | None = None
    contents: dict[bytes, str] = field(default_factory=dict)
    """Maps a digest of each sample's content to its source, to find overlap between splits."""
    unreadable: dict[int, str] = field(default_factory=dict)
    """Maps the index of each sample that does not decode to its error message."""
    buckets: dict[str, int] | None = None
    """The number of samples in each bucket, by a label such as "832 x 1216"."""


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

    def __init__(self, samples: int, limit: int) -> None:
        self._samples, self._limit = samples, limit
        self._problems: list[str] = []

    def add(self, problems: Iterable[str]) -> list[str]:
        """Returns those that are new."""
        new = [p for p in dict.fromkeys(problems) if p not in self._problems]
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
