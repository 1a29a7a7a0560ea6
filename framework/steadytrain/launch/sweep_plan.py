"""What a sweep varies, in the grammar of Hydra's sweepers, and the jobs known before it starts."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Glob, IntervalSweep, Override
from omegaconf import DictConfig, OmegaConf

from steadytrain.config import overrides as grammar
from steadytrain.config.compose import job_part, naming_the_key, path_keys
from steadytrain.config.files import ConfigFiles
from steadytrain.config.search_path import unresolved
from steadytrain.errors import InputError, NotWholeNumberError
from steadytrain.launch.composer import ComposedJob, Composer

_COUNTS = ["sweeper.n_trials", "sweeper.n_jobs", "sweeper.max_batch_size"]
_COUNTS += ["launcher.nodes", "launcher.tasks_per_node"]


class SweepPlan:
    def __init__(self, composer: Composer, overrides: Sequence[str]) -> None:
        self.composer, files = composer, composer.files
        written, hydra = _for_sweeper(overrides, files)
        composer.for_hydra = [*filter(grammar.is_for_hydra, written), "hydra.mode=MULTIRUN"]
        # The last value of a key wins. Optuna would prefer a fixed one to a range.
        typed = {grammar.key_of(text): text for text in written if not grammar.is_for_hydra(text)}
        self.typed = list(typed.values())
        with naming_the_key():
            _check_counts(hydra)
        params = unresolved(hydra.sweeper).get("params") or {}
        in_files = [f"{k}={value}" for k, value in params.items() if grammar.key_of(k) not in typed]
        self.params = _for_sweeper([*in_files, *overrides], files)[0][: len(in_files)]
        """The sweeper's `params` that no override replaces."""
        self._space = [*self.params, *self.typed]
        parsed = map(grammar.parse_as_hydra, self._space)
        self.swept = {each.key_or_group for each in parsed if each.is_sweep_override()}
        self.is_grid = hydra.sweeper._target_.endswith(".BasicSweeper")
        self.is_in_process = hydra.launcher._target_.endswith(".BasicLauncher")

    def known_jobs(self) -> list[list[str]]:
        """All the jobs of a grid. For a search: one trial, and it with each other choice."""
        options = [_samples(text, self.is_grid) for text in self._space]
        if self.is_grid:
            return list(map(list, itertools.product(*options)))
        first = [samples[0] for samples in options]
        others = ((n, other) for n, samples in enumerate(options) for other in samples[1:])
        return [first, *([*first[:n], other, *first[n + 1 :]] for n, other in others)]

    def job(self, overrides: Sequence[str], number: int) -> ComposedJob:
        return self.composer.job([*self.composer.for_hydra, *overrides], number)

    def check_jobs(self) -> ComposedJob:
        """Find a mistake before any job starts. Returns the first job."""
        first, *others = self.known_jobs()
        try:
            job = self.job(first, 0)
        except NotWholeNumberError as error:
            advice = " To search whole numbers, write int(interval(A,B))." * (not self.is_grid)
            raise InputError(f"{error}{advice}") from None
        for number, overrides in enumerate(others, 1):
            self.check_root(other := self.job(overrides, number), job.root)
            mine, theirs = unresolved(job.config.hydra), unresolved(other.config.hydra)
            for name in ("launcher", "sweeper", "callbacks"):
                if mine[name] != theirs[name]:
                    raise InputError(
                        f"Jobs 0 and {number} differ in hydra.{name}, and a sweep has only one. "
                        "Start each by itself, or set it on the command line."
                    )
        return job

    def check_root(self, job: ComposedJob, root: Path) -> None:
        if job.root != root and not self.is_grid and not job.has_new_folder:
            raise InputError(
                f"A search needs one folder, and its trials would go to {root} and {job.root}. "
                "Name trials with hydra.sweep.subdir, and put a path with a comma in quotes."
            )

    def swept_in(self, overrides: Sequence[str]) -> set[str]:
        """A sweeper may add keys, as from Optuna's `custom_search_space`."""
        added = set(map(grammar.key_of, overrides)) - set(map(grammar.key_of, self._space))
        return self.swept | added


def is_sweep(text: str) -> bool:
    """Whether it would be one under --multirun."""
    return len(_plain_values(text)) > 1 or _function_sweep(text) is not None


def _for_sweeper(texts: Sequence[str], files: ConfigFiles) -> tuple[list[str], DictConfig]:
    """Paths are quoted, and `glob` and `shuffle` spelled out. Also gives job 0's `hydra` node."""
    listed = [(text, _listed_values(text, files, texts)) for text in texts]
    picks, settings = files.split([_with_value(t, values[0]) for t, values in listed if values])
    config = files.merge(picks)
    paths = path_keys(grammar.apply(job_part(config), list(map(grammar.parse, settings))))
    return [_joined(t, values, paths) if values else t for t, values in listed], config.hydra


def _samples(text: str, is_grid: bool) -> list[str]:
    if not (override := grammar.parse_as_hydra(text)).is_sweep_override():
        return [text]
    if not isinstance(sweep := override.value(), IntervalSweep):
        count = 1 if override.is_range_sweep() and not is_grid else None
        return [
            _with_value(text, v) for v in itertools.islice(override.sweep_string_iterator(), count)
        ]
    if is_grid:
        raise InputError(f"{text} needs a search. Add hydra/sweeper=optuna, or list the values.")
    # An end may be just out of bounds. Just off the middle, a key for whole numbers refuses floats.
    low, high = sweep.start or 0, sweep.end or 0
    inside = (low + high) // 2 if isinstance(low, int) else low + 0.4999999 * (high - low)
    return [_with_value(text, str(inside))]


def _listed_values(text: str, files: ConfigFiles, others: Sequence[str]) -> list[str]:
    """Empty for a deletion, and for a sweep that the sweeper has to interpret."""
    key = text.partition("=")[0]
    if grammar.is_for_hydra(text) and is_sweep(text):
        raise InputError(f"Hydra cannot sweep over its own settings. Give {key} one value.")
    if text.startswith("~"):
        return []
    if not (override := _function_sweep(text)):
        grammar.parse(text)  # it may be no override at all
        return _plain_values(text)
    if isinstance(sweep := override.value(), IntervalSweep):
        return []
    if isinstance(sweep, Glob):
        values = sweep.filter(files.group_options(override.key_or_group, others))
    elif override.is_range_sweep() and not getattr(sweep, "shuffle", False):
        if next(override.sweep_string_iterator(), None) is not None:
            return []
        values = []
    else:
        values = list(override.sweep_string_iterator())
    if not values:
        advice = "glob() matches the options of a config group" if isinstance(sweep, Glob) else ""
        raise InputError(f"{text} has no values. {advice or 'Give it at least one'}.")
    return values


def _plain_values(text: str) -> list[str]:
    """They stay as typed, because only the schema knows which are paths."""
    value = text.partition("=")[2]
    items = value.split(",")
    if len(items) > 1 and all(map(_is_whole_value, items)) and not os.path.lexists(value):
        return [item.strip() for item in items]
    return [value]


def _is_whole_value(item: str) -> bool:
    """False if the comma beside it is escaped, quoted or inside brackets."""
    is_balanced = all(item.count(left) == item.count(right) for left, right in ("()", "[]", "{}"))
    return is_balanced and not item.lstrip().startswith(("'", '"')) and not item.endswith("\\")


def _function_sweep(text: str) -> Override | None:
    """Any sweep that is more than a list of plain values."""
    if len(_plain_values(text)) > 1 or os.path.lexists(text.partition("=")[2]):
        return None
    try:
        override = grammar.parse_as_hydra(text)
    except InputError:  # it is a path, or composing the job will report it
        return None
    return override if override.is_sweep_override() else None


def _joined(text: str, values: Sequence[str], paths: set[str]) -> str:
    is_path = grammar.key_of(text) in paths
    return _with_value(text, ",".join(_quoted(_with_value(text, v), is_path) for v in values))


def _quoted(text: str, is_path: bool) -> str:
    """Its value. A sweeper parses and rewrites that, which would turn 1e3 into 1000.0."""
    override, value = grammar.parse_checked(text, is_path), text.partition("=")[2]
    is_plain = re.fullmatch(r"[\w./-]+", value, re.ASCII)
    if is_plain and grammar.parse_as_hydra(text).value() == override.value():
        return value
    return override.get_value_string()


def _with_value(text: str, value: str) -> str:
    return f"{text.partition('=')[0]}={value}"


def _check_counts(hydra: DictConfig) -> None:
    """The plugins do not, and fail in ways that name no key."""
    for key in _COUNTS:
        if (count := OmegaConf.select(hydra, key)) is not None and count < 1:
            raise InputError(f"hydra.{key}={count} is not valid: it should be at least 1.")
