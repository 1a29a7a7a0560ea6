"""What a sweep varies, and the jobs that are known before it starts."""

from collections.abc import Sequence

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from steadytrain.config.overrides import is_for_hydra, key_of, parse_as_hydra
from steadytrain.config.sweeps import for_sweeper, sample_jobs
from steadytrain.errors import InputError
from steadytrain.jobs import Job, JobLoader


class SweepPlan:
    def __init__(self, jobs: JobLoader, overrides: Sequence[str]) -> None:
        self.jobs, composer = jobs, jobs.composer
        written = for_sweeper(overrides, composer)
        self.for_hydra = [*filter(is_for_hydra, written), "hydra.mode=MULTIRUN"]
        # The last value of a key wins. Optuna would prefer a fixed one to a range.
        typed = {key_of(text): text for text in written if not is_for_hydra(text)}
        self.typed = list(typed.values())
        config = self.whole_config()
        sweeper = config.hydra.sweeper
        params = OmegaConf.to_container(sweeper).get("params") or {}  # type: ignore[union-attr]
        in_files = [f"{k}={value}" for k, value in params.items() if key_of(k) not in typed]
        self.params = for_sweeper([*in_files, *overrides], composer)[: len(in_files)]
        """The sweeper's `params` that no override replaces."""
        self._space = [*self.params, *self.typed]
        self.swept = {
            o.key_or_group for o in map(parse_as_hydra, self._space) if o.is_sweep_override()
        }
        self.is_grid = sweeper._target_.endswith(".BasicSweeper")
        self.is_in_process = config.hydra.launcher._target_.endswith(".BasicLauncher")

    def whole_config(self) -> DictConfig:
        """As the sweeper gets it: no swept key is set."""
        overrides = [*self.for_hydra, *self.typed]
        return self.jobs.composer.load_configuration(None, overrides, RunMode.MULTIRUN)

    def known_jobs(self) -> list[list[str]]:
        """All those of a grid. For a search, trials that cover each choice."""
        if not self.is_grid:
            return list(sample_jobs(self._space))
        overrides = list(map(parse_as_hydra, self._space))
        for override in overrides:
            if override.is_interval_sweep():
                raise InputError(
                    f"{override.input_line} needs a search. Add hydra/sweeper=optuna, or list the "
                    "values."
                )
        return BasicSweeper.split_arguments(overrides, None)[0]

    def load(self, overrides: Sequence[str], number: int) -> Job:
        return self.jobs.load([*self.for_hydra, *overrides], number)

    def check_jobs(self) -> Job:
        """Finds a mistake before any job starts. Returns the first."""
        first, *others = self.known_jobs()
        job = self.load(first, 0)
        for number, overrides in enumerate(others, 1):
            self.load(overrides, number)
        return job
