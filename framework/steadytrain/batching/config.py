"""The keys under `data` that every recipe has."""

import codecs
from typing import Annotated, Any, ClassVar

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from steadytrain.config.section import Section
from steadytrain.fields import AbsolutePath, Names

Corpora = AbsolutePath | Annotated[list[AbsolutePath], Field(min_length=1)] | None


class DataConfig(Section):
    only_for_new_runs: ClassVar[tuple[str, ...]] = ("max_held_out",)
    """Keys that mean nothing to a run that was stored without them."""

    train: Corpora = None
    """A file or folder, or a list of them. The format is detected."""
    valid: Corpora = None
    """Null: a share of the training data is held out."""
    test: Corpora = None
    """Scored once, when the run ends."""
    root: AbsolutePath | None = None
    """A corpus that brings its own splits or, beside `train`, where its relative paths start."""
    old_prefix: str | None = None
    """In a listing's paths, this start is replaced by `new_prefix`."""
    new_prefix: AbsolutePath | None = None
    """See `old_prefix`."""
    encoding: str | None = None
    """Of the listings, such as `cp1251`. Null: each file's is detected."""
    ignore_columns: Names = []  # noqa: RUF012 (pydantic copies defaults)
    """Columns of a table that look like times or a split, and are not."""
    skip_bad_samples: bool = False
    """Leave out and name the samples that start-up finds missing or bad, rather than refuse."""
    valid_share: float = Field(0.05, gt=0, lt=1)
    """What is held out of the training data when there is no validation data."""
    max_held_out: PositiveInt | None = 1000
    """The most samples that a new run holds out. It is null if you set `valid_share` alone."""
    split_seed: NonNegativeInt = 0
    """Picks the held-out share. It is apart from `seed`, so that seeds share a validation set."""
    workers: NonNegativeInt = 0
    """Processes that prepare batches; worth raising on a GPU. They do not change the batches."""
    cache_mb: NonNegativeFloat = 512.0
    """Decoded training samples to keep in memory, in each loading process. The rest is read when
    needed."""
    max_unreadable: NonNegativeInt = 100
    """Samples that may turn out unreadable, and be left out, before the run stops."""

    @model_validator(mode="before")
    @classmethod
    def _a_given_share_has_no_cap(cls, values: Any) -> Any:
        is_given = isinstance(values, dict) and "valid_share" in values
        return {"max_held_out": None} | values if is_given else values

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "ascii")  # which also refuses codecs that are not of text
        except LookupError:
            raise ValueError("write an encoding that Python knows, such as cp1251") from None
        return name and codecs.lookup(name).name
