"""With several ranks: what they tell each other of a step. One process never runs this.

All of it travels with the guard's own message, so that a healthy step has one collective.
"""

from collections.abc import Callable, Iterator
from typing import Any

from steadytrain.batching.loading import RankBatch
from steadytrain.distributed.ranks import FAILURES, Ranks, failure_message
from steadytrain.training.step import weight_of


class Exchange:
    """Iterates over this rank's batches. It reads one ahead, to send that batch's weight."""

    def __init__(
        self, ranks: Ranks, batches: Iterator[RankBatch], own_news: Callable[[], Any]
    ) -> None:
        self._ranks, self._batches, self._own_news = ranks, batches, own_news
        self._next: RankBatch | BaseException | None = None
        ranks.own_news = self._message

    def __next__(self) -> RankBatch:
        ranks = self._ranks
        if self._next is None:
            self._read_ahead()
            ranks.sync()
        batch, weights = self._next, [message["weight"] for message in ranks.news]
        failure = batch if isinstance(batch, BaseException) else None
        ranks.raise_on_all(failure, [message["read_failure"] for message in ranks.news])
        assert isinstance(batch, RankBatch)
        self._read_ahead()
        if None in weights:  # a rank could read nothing, not even a filler
            return batch._replace(micro_batches=[])
        return batch._replace(total_weight=sum(weights))

    def news(self, is_usual: bool) -> list[Any]:
        """Each rank's. An unusual step may have taken long, so the ranks are asked again."""
        if not is_usual:
            self._ranks.sync()
        return [message["news"] for message in self._ranks.news]

    def _read_ahead(self) -> None:
        try:
            self._next = next(self._batches)
        except FAILURES as error:
            self._next = error

    def _message(self) -> dict[str, Any]:
        batch = self._next
        samples = batch.micro_batches if isinstance(batch, RankBatch) else []
        return {
            "news": self._own_news(),
            "weight": weight_of(samples) if samples else None,
            "read_failure": failure_message(batch if isinstance(batch, BaseException) else None),
        }
