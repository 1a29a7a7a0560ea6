"""One command composes its config several times, and should warn only once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_repeats(said: set[str]) -> Iterator[None]:
    """Drops the log lines that are in `said`, and adds the others to it."""
    handlers, new = logging.getLogger().handlers[:], dict[str, logging.LogRecord]()

    def is_new(record: logging.LogRecord) -> bool:
        text = record.getMessage()  # each handler asks about the same record
        return text not in said and new.setdefault(text, record) is record

    for handler in handlers:
        handler.addFilter(is_new)
    try:
        yield
    finally:
        said.update(new)
        for handler in handlers:
            handler.removeFilter(is_new)
