"""The keys under `data` that every recipe has."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from steadytrain.config.section import Section
from steadytrain.fields import AbsolutePath

Corpora = AbsolutePath | Annotated[list[AbsolutePath], Field(min_length=1)] | None


class DataConfig(Section):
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
    skip_bad_samples: bool = False
    """Leave out and name the samples that start-up finds missing or bad, rather than refuse."""
    valid_share: float = Field(0.05, gt=0, lt=1)
    """What is held out of the training data when there is no validation data."""
    split_seed: NonNegativeInt = 0
    """Picks the held-out share. It is apart from `seed`, so that seeds share a validation set."""
    workers: NonNegativeInt = 0
    """Processes that prepare batches; worth raising on a GPU. They do not change the batches."""
    cache_mb: NonNegativeFloat = 512.0
    """Decoded training samples to keep in memory, in each loading process. The rest is read when
    needed."""
    max_unreadable: NonNegativeInt = 100
    """Samples that may turn out unreadable, and be left out, before the run stops."""
