"""What the ranks tell each other in a healthy step, as one collective."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from steadytrain.batching.loading import RankBatch
from steadytrain.distributed.ranks import FAILURES, Ranks, failure_message, raise_on_all
from steadytrain.training.recipe_loss import total_weight


class StepExchange:
    """All of it travels with the guard's measurements, between backward and the update.

    So the next batch is read a step early, for its weight. And a failure between two steps is held
    until that message, which then stops all ranks before their weights change.
    """

    def __init__(self, ranks: Ranks, status: Callable[[], Any]) -> None:
        """`status` is whatever else a rank has to report of a step."""
        self._ranks, self._status = ranks, status
        self._held: BaseException | None = None
        self._next: RankBatch | BaseException | None = None
        self._news: list[dict[str, Any]] | None = None

    def next_batch(
        self, batches: Iterator[RankBatch], is_last: bool
    ) -> tuple[RankBatch, list[float | None]]:
        """With each rank's total of sample weights. That is None where nothing was readable."""
        if self._next is None:
            self._next, self._news = _read(batches), None
        batch, news, self._next = self._next, self._news or self._exchange(), None
        mine = batch if isinstance(batch, BaseException) else None
        raise_on_all(mine, [part["read_failure"] for part in news])
        assert isinstance(batch, RankBatch)
        self._news = None
        if self._ranks.size > 1 and not is_last:
            self._next = _read(batches)
        return batch, [part["weight"] for part in news]

    def gather(self, measured: Any) -> list[Any]:
        """For the guard, in place of `Ranks.gather`."""
        if self._ranks.size == 1:
            return [measured]
        return [part["measured"] for part in self._exchange(measured)]

    def statuses(self, is_usual: bool) -> list[Any]:
        """Each rank's. After a step that was not usual, and may have taken long, asked again."""
        news = self._news if self._news and is_usual else self._exchange()
        return [part["status"] for part in news]

    @property
    def has_failed(self) -> bool:
        return self._held is not None

    @contextmanager
    def holding(self) -> Iterator[None]:
        """For work with no messages in it. If it fails, so do all ranks, at the next message."""
        try:
            yield
        except FAILURES as error:
            self._held = self._held or error
        if self._ranks.size == 1:
            self.settle()

    def settle(self) -> None:
        """Raises now what any rank holds. Call it before anything that a failure should prevent."""
        raise_on_all(self._held, self._ranks.gather(failure_message(self._held)))

    @contextmanager
    def held_failure_first(self) -> Iterator[None]:
        """A step may fail only because of what the held failure left behind."""
        try:
            yield
        except Exception as error:
            if self._held is None or self._held is error:
                raise
            raise self._held from None

    def _exchange(self, measured: Any = None) -> list[dict[str, Any]]:
        batch = self._next
        has_samples = isinstance(batch, RankBatch) and batch.micro_batches
        mine = {
            "measured": measured,
            "status": self._status(),
            "failure": failure_message(self._held),
            "weight": total_weight(has_samples) if has_samples else None,
            "read_failure": failure_message(batch if isinstance(batch, BaseException) else None),
        }
        self._news = news = self._ranks.gather(mine)
        raise_on_all(self._held, [part["failure"] for part in news])
        return news


def _read(batches: Iterator[RankBatch]) -> RankBatch | BaseException:
    try:
        return next(batches)
    except FAILURES as error:
        return error
