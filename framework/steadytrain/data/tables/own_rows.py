"""The rows that a user's `data.reader` yields."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from steadytrain.batching.problems import Problem, bad_row
from steadytrain.config.section import import_function
from steadytrain.data.tables.json_rows import Row
from steadytrain.errors import InputError


def own_rows(reader: str, path: Path, example: str) -> Iterator[Row | Problem]:
    rows = import_function(reader)(path)
    if not isinstance(rows, Iterable):
        raise InputError(f"data.reader={reader} should yield a dict for each sample.")
    for number, row in enumerate(rows, 1):
        source = f"{path} (row {number} from {reader})"
        if isinstance(row, Mapping):
            yield source, {str(k): str(v) if isinstance(v, Path) else v for k, v in row.items()}
        else:
            yield bad_row(source, f"yield a dict such as {example}.")
