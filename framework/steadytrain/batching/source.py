"""The part of a recipe that provides data."""

from typing import Any, Protocol

from steadytrain.batching.dataset import Dataset, SplitName
from steadytrain.batching.problems import Inspection


class DataSource(Protocol):
    config: Any
    assets: dict[str, Any]

    def dataset(self, split: SplitName) -> Dataset | None: ...

    def inspect(self, split: SplitName) -> Inspection | None: ...
