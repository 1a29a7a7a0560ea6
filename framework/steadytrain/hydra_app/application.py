"""One `steadytrain train` command: a run or a sweep, on this process's ranks."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from steadytrain.config.compose import Composer
from steadytrain.config.files import ConfigOptions
from steadytrain.config.hydra_state import hydra_1_3
from steadytrain.config.overrides import is_for_hydra
from steadytrain.config.projects import make_importable
from steadytrain.config.sweeps import is_sweep
from steadytrain.config.values import naming_the_key
from steadytrain.distributed.config import ParallelConfig
from steadytrain.distributed.process_group import all_have, joined
from steadytrain.distributed.ranks import Ranks
from steadytrain.distributed.slurm import as_rank, task_variables
from steadytrain.errors import InputError, describe
from steadytrain.hydra_app.sweep import Sweep
from steadytrain.hydra_app.sweep_plan import SweepPlan
from steadytrain.hydra_app.task import Abort, Task
from steadytrain.jobs import JobLoader
from steadytrain.store.run_folder import made_folder

log = logging.getLogger(__name__)

_LOCAL_LAUNCHERS = ("basic", "joblib", "submitit_local")


class Application:
    def __init__(
        self, overrides: Sequence[str], options: ConfigOptions, multirun: bool, force: bool
    ) -> None:
        self.overrides = list(overrides)
        self.jobs = JobLoader(overrides, options, in_sweep=multirun, force=force)
        self.sweep: SweepPlan | None = None
        if multirun or _mode(self.jobs.composer, overrides) == RunMode.MULTIRUN:
            self.jobs.composer.stored = None
            self.sweep = SweepPlan(self.jobs, overrides)

    def run(self) -> int:
        """Returns the exit status."""
        first = self.sweep.check_jobs() if self.sweep else self.jobs.load(self.overrides)
        with self._ranks(first.recipe.config.trainer) as ranks, self.hydra() as hydra:
            self.jobs.agree_on_folders(first, ranks)
            _find_users_code(first.config)
            try:
                return Sweep(self.sweep, ranks).run() if self.sweep else self._run_one(hydra, ranks)
            except Abort as abort:
                if abort.error:
                    raise abort.error from abort.error.__cause__
                raise

    @contextmanager
    def hydra(self) -> Iterator[Hydra]:
        """Hydra's logging replaces the root logger's handlers, so those are restored too."""
        state, root = GlobalHydra.instance(), logging.getLogger()
        callers, handlers, level = state.hydra, root.handlers[:], root.level
        job = HydraConfig.instance().cfg
        try:
            with hydra_1_3(), naming_the_key():
                state.hydra = Hydra("steadytrain", self.jobs.composer)
                yield state.hydra
        except HydraException as error:  # as from a plugin's or a callback's settings
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            reason = f"\nThe cause: {describe(cause)}" if cause is not error else ""
            raise InputError(f"Hydra cannot go on: {error}{reason}") from None
        finally:
            state.hydra, root.handlers = callers, handlers
            HydraConfig.instance().cfg = job
            root.setLevel(level)

    def _run_one(self, hydra: Hydra, ranks: Ranks) -> int:
        job = self.jobs.load(self.overrides)
        _check_unused_plugins(job.config.hydra)
        maximizes = job.recipe.higher_is_better
        task = Task(self.jobs, self.overrides, maximizes, has_ranks=ranks.size > 1)
        with made_folder(job.checked_folder().path):
            name = self.jobs.composer.options.config_name
            return int(hydra.run(name, task, self.overrides).return_value.status)

    @contextmanager
    def _ranks(self, config: ParallelConfig) -> Iterator[Ranks]:
        """Tasks of srun with one command train together. With different ones, each is alone."""
        with ExitStack() as stack:
            if variables := task_variables():
                with as_rank(variables):
                    size = variables["WORLD_SIZE"]
                    log.info("Waiting for srun's %s tasks. To train alone, set WORLD_SIZE=1.", size)
                    agree = stack.enter_context(all_have(self._fingerprint(), config))
                if agree:
                    stack.enter_context(as_rank(variables))
                else:
                    log.info("The tasks have different overrides, so each trains alone.")
            yield stack.enter_context(joined(config))

    def _fingerprint(self) -> str:
        text = repr((self.overrides, self.jobs.composer.options))
        text += repr([os.environ.get(name) for name in re.findall(r"oc\.env:(\w+)", text)])
        return hashlib.sha256(text.encode()).hexdigest()


def _mode(composer: Composer, overrides: Sequence[str]) -> RunMode | None:
    """A config file may ask for a sweep. The job's own keys cannot, and may not parse yet."""
    fixed = [t for t in overrides if is_for_hydra(t) or not is_sweep(t)]
    return composer.files_only(fixed).hydra.mode


def _check_unused_plugins(hydra: DictConfig) -> None:
    if (launcher := hydra.runtime.choices.get("hydra/launcher", "basic")) not in _LOCAL_LAUNCHERS:
        raise InputError(  # or the run would start on the login node
            f"hydra/launcher={launcher} has no effect without --multirun. Add that or, to train "
            "on this machine, hydra/launcher=basic."
        )
    picks = (
        (group, hydra.runtime.choices.get(group, "basic"))
        for group in ("hydra/launcher", "hydra/sweeper")
    )
    unused = [f"{group}={option}" for group, option in picks if option != "basic"]
    for setting in unused or ["hydra.sweeper.params"] * bool(hydra.sweeper.get("params")):
        log.warning("%s has no effect without --multirun. One run starts here.", setting)


def _find_users_code(config: DictConfig) -> None:
    """A console script does not import from the working folder by itself."""
    callbacks = [c for c in config.hydra.callbacks.values() if isinstance(c, DictConfig)]
    names = [
        config.hydra.sweeper.get("custom_search_space"),
        *(c.get("_target_") for c in callbacks),
    ]
    for name in filter(None, names):
        make_importable(str(name))
