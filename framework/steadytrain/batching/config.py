"""The keys under `data` that every recipe has."""

import codecs
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from steadytrain._util.paths import is_within
from steadytrain.config.section import Section
from steadytrain.fields import AbsolutePath, Names

_Paths = AbsolutePath | Annotated[list[AbsolutePath], Field(min_length=1)]
Corpora = _Paths | None


class DataConfig(Section):
    free_on_resume: ClassVar[tuple[str, ...]] = (
        *("test", "test_sets", "workers", "cache_mb", "max_unreadable", "max_held_out"),
        *("ignore_columns", "skip_bad_samples"),
    )
    """The keys that may change when a run resumes. A subclass lists only the keys that it adds."""
    size_limit: ClassVar[str | None] = None
    """The key that leaves large samples out of training, to suggest when memory runs out."""

    train: Corpora = None
    """The training data: a file, a folder or a glob, or a list of them. The format is detected."""
    weights: list[PositiveFloat] | None = None
    """For each path in `train`, its relative share of the samples drawn. Null: by its size."""
    valid: Corpora = None
    """The validation data. If null, part of the training data is held out."""
    test: Corpora = None
    """The test data, scored once when the run ends."""
    test_sets: dict[str, _Paths] | None = None
    """More test data by name, as in `data.test_sets.clean=PATH`. Each is scored apart."""
    root: AbsolutePath | None = None
    """A corpus that has its own splits. If `train` is set, this is instead the folder that relative
    paths start from."""
    old_prefix: str | None = None
    """This prefix of the paths in a manifest is replaced by `new_prefix`."""
    new_prefix: AbsolutePath | None = None
    """The replacement for `old_prefix`. Without `old_prefix`, the one folder that all relative
    paths start from."""
    encoding: str | None = None
    """The encoding of text files that are not UTF-8, such as `cp1251`. Null: it is detected."""
    ignore_columns: Names = []  # noqa: RUF012 (pydantic copies defaults)
    """Table columns to ignore, because they only look like times, a split or a language."""
    skip_bad_samples: bool = False
    """Skip and name the samples found missing or bad at start-up, instead of stopping."""
    valid_share: float = Field(0.05, gt=0, lt=1)
    """The fraction of the training data to hold out when there is no validation data."""
    max_held_out: PositiveInt | None = 1000
    """The most samples that a new run holds out. It is null if you set `valid_share` alone."""
    split_seed: NonNegativeInt = 0
    """Seeds the held-out split. It is separate from `seed`, so seeds share a validation set."""
    workers: NonNegativeInt | Literal["auto"] = 0
    """Data loader processes. They do not change the batches. `auto` is none on a CPU. On a GPU it
    is one fewer than the rank's share of the cores, and at most 8."""
    cache_mb: NonNegativeFloat = 512.0
    """Megabytes of decoded training samples to cache in each loader process. The rest is read when
    needed."""
    shuffle_mb: PositiveFloat = 512.0
    """Megabytes of shards that are shuffled together. For compressed Parquet, each loader process
    holds this much."""
    max_unreadable: NonNegativeInt = 100
    """How many unreadable samples may be skipped before the run stops."""

    @property
    def chosen_workers(self) -> int:
        assert self.workers != "auto", "call Config.resolve_auto first"
        return self.workers

    def fixed_on_resume(self) -> set[str]:
        free = (key for kind in type(self).mro() for key in vars(kind).get("free_on_resume", ()))
        return set(type(self).model_fields).difference(free)

    def is_beside_training_data(self, place: Path) -> bool:
        """Whether this is one of the folders of `train`, or a file in one."""
        given = self.train if isinstance(self.train, list) else [self.train]
        return _folder_of(place) in map(_folder_of, filter(None, given))

    def forget_corpus(self, other_data: Iterable[Path], given_keys: Collection[str]) -> None:
        """A run's keys about its own files say nothing of `other_data`, unless it is among them."""
        if all(
            self.is_beside_training_data(path) or (self.root and is_within(path, self.root))
            for path in other_data
        ):
            return
        keys = {"root", "encoding"}
        if not (self.old_prefix and re.match(r"/|\w+:", self.old_prefix)):  # so it is relative
            keys |= {"old_prefix", "new_prefix"}
        for key in keys:
            if f"data.{key}" not in given_keys:
                setattr(self, key, None)

    @model_validator(mode="before")
    @classmethod
    def _a_given_share_has_no_cap(cls, values: Any) -> Any:
        is_given = isinstance(values, dict) and "valid_share" in values
        return {"max_held_out": None} | values if is_given else values

    @model_validator(mode="after")
    def _a_weight_for_each_corpus(self) -> Self:
        count = len(self.train) if isinstance(self.train, list) else 1
        if self.weights is not None and (self.train is None or len(self.weights) != count):
            raise ValueError(
                "data.weights needs one number for each path in data.train, as in "
                "'data.train=[a,b]' 'data.weights=[3,1]'"
            )
        return self

    @field_validator("test", mode="before")
    @classmethod
    def _not_by_name(cls, value: Any) -> Any:
        if isinstance(value, dict):
            raise ValueError("for several test sets, write data.test_sets.NAME=PATH for each")
        return value

    @field_validator("test_sets")
    @classmethod
    def _names_fit_files(cls, sets: dict[str, Any] | None) -> dict[str, Any] | None:
        if not all(re.fullmatch(r"[\w-]{1,50}", name) for name in sets or ()):
            raise ValueError("give each a name of up to 50 letters, digits, _ and -")
        return sets

    @field_validator("workers", mode="wrap")
    @classmethod
    def _count_or_auto(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:  # it would name each member of the union as a key
            raise ValueError("write auto, or a whole number from 0 up") from None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "ascii")  # also rejects codecs that are not text encodings
        except LookupError:
            raise ValueError("write an encoding that Python knows, such as cp1251") from None
        return name and codecs.lookup(name).name


def _folder_of(place: Path) -> Path:
    return (place if place.is_dir() else place.absolute().parent).resolve()
