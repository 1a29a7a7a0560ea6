"""A sweep: Hydra's sweeper proposes jobs, its launcher runs them, and this checks and reports."""

import logging
import math
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, configure_log
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig

from steadytrain.config.overrides import escaped, key_of
from steadytrain.distributed.ranks import Ranks
from steadytrain.errors import InputError, MachineError, SteadytrainError, TrainingError, describe
from steadytrain.launch.composer import ComposedJob
from steadytrain.launch.sweep_plan import SweepPlan
from steadytrain.launch.task import Abort, Callbacks, JobResult, Task, command_line, short_path
from steadytrain.store.run_folder import RunFolder, made_folder
from steadytrain.training.loop import monitor_of

log = logging.getLogger(__name__)

Jobs = Sequence[Sequence[str]]


class Sweep:
    def __init__(self, plan: SweepPlan, ranks: Ranks) -> None:
        self._plan, self._composer, self._ranks = plan, plan.composer, ranks
        self._first = plan.job(plan.known_jobs()[0], 0)
        self._has_launched = False
        self._roots: dict[Path, None] = {}
        self._folders: dict[Path, tuple[int, list[str]]] = {}
        self._results: dict[int, tuple[JobResult, Sequence[str]]] = {}

    def run(self) -> int:
        """Returns the exit status."""
        ranks, first = self._ranks, self._first
        config = self._config_for(first)
        if self._plan.is_grid:
            self._check_folders(self._plan.known_jobs(), 0)
        maximizes = _set_direction(config.hydra.sweeper, first.recipe.higher_is_better)
        task = Task(maximizes, ranks.size > 1, is_in_process=self._plan.is_in_process)
        configure_log(config.hydra.hydra_logging, config.hydra.verbose)
        context = HydraContext(self._composer, Callbacks(config))  # type: ignore[arg-type]
        try:
            with made_folder(first.root), self._plugin_failures():
                (self._lead if ranks.is_main else self._follow)(config, context, task)
        except Abort as abort:
            if abort.error:
                raise
        if ranks.is_main:
            self._log_ending(maximizes)
        return self._status()

    def _config_for(self, first: ComposedJob) -> DictConfig:
        """The sweeper and the launcher get the first job's config."""
        config = self._composer.compose(first.overrides)
        config.hydra.overrides.task = self._plan.typed
        config.hydra.sweep.dir = escaped(str(first.root))
        if "params" in config.hydra.sweeper:
            config.hydra.sweeper.params = dict(t.split("=", 1) for t in self._plan.params) or None
        if self._ranks.size > 1 and not self._plan.is_in_process:
            raise InputError(
                "This launcher starts its own processes. Run it without torchrun or srun."
            )
        if config.hydra.launcher._target_.endswith(".SlurmLauncher") and not shutil.which("sbatch"):
            raise InputError(
                "There is no sbatch command here. Launch from the cluster, or try "
                "hydra/launcher=submitit_local."
            )
        return config

    def _lead(self, config: DictConfig, context: HydraContext, task: Task) -> None:
        """As `Hydra.multirun`, except that each batch of jobs passes through `launch`."""
        name = self._composer.files.options.config_name
        context.callbacks.on_multirun_start(config=config, config_name=name)
        logging.getLogger("alembic").setLevel(logging.WARNING)  # it logs each import of Optuna's
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=context, task_function=task, config=config
        )
        holder: Any = getattr(sweeper, "sweeper", sweeper)  # most plugins hide their implementation
        self._launcher, holder.launcher = holder.launcher, self
        sweeper.sweep(arguments=self._plan.typed)
        self._ranks.share(None)
        context.callbacks.on_multirun_end(config=config, config_name=name)

    def _follow(self, config: DictConfig, context: HydraContext, task: Task) -> None:
        """Only rank 0 has a sweeper, or each rank would draw its own trials."""
        self._launcher = Plugins.instance().instantiate_launcher(context, task, config)
        while shared := self._ranks.share(None):
            self._launch(*shared)

    def launch(self, job_overrides: Jobs, initial_job_idx: int) -> Sequence[JobReturn]:
        """The sweeper calls this in place of the launcher's method."""
        return self._launch(*self._ranks.share([list(map(list, job_overrides)), initial_job_idx]))

    def _launch(self, batch: Jobs, first: int) -> Sequence[JobReturn]:
        self._check_folders(batch, first)
        self._has_launched |= self._plan.is_in_process
        returns = self._launcher.launch(batch, initial_job_idx=first)
        self._has_launched = True
        for number, (overrides, job) in enumerate(zip(batch, returns, strict=True), first):
            if job.status == JobStatus.COMPLETED:
                self._results[number] = job.return_value, overrides
                if not self._plan.is_in_process:  # its own lines may have gone to a file
                    _log_result(number, job.return_value)
        if any(result.is_interrupted for result, _ in self._results.values()):
            raise Abort
        return returns

    def _check_folders(self, batch: Jobs, first: int) -> None:
        """A job's folder must not hold the run of other values, as after reordering a sweep."""
        checked = list(self._folders.values())
        for number, overrides in enumerate(map(list, batch), first):
            if (number, overrides) in checked:
                continue
            try:
                job = self._plan.job(overrides, number)
            except InputError:  # a trial with impossible values will fail by itself
                continue
            self._plan.check_root(job, self._first.root)
            self._roots[job.root] = None
            other, _ = self._folders.setdefault(job.folder.path, (number, overrides))
            if other != number:
                raise InputError(
                    f"Jobs {other} and {number} would share {job.folder.path}. Add "
                    "${hydra.job.num} to hydra.sweep.subdir."
                )
            try:
                job.folder.check_fits(job.recipe.config, self._plan.swept_in(overrides))
            except InputError as error:
                if self._plan.is_grid or not job.folder.config.is_file():
                    raise
                raise InputError(
                    f"{error}\n{job.root} holds another search. A search resumes only with the "
                    "same ranges and hydra.sweeper.sampler.seed."
                ) from None

    @contextmanager
    def _plugin_failures(self) -> Iterator[None]:
        try:
            yield
        except (SteadytrainError, HydraException):
            raise
        except Exception as error:
            # Such as a job that Slurm refuses or cancels, or a worker that is killed.
            if type(error).__module__.partition(".")[0] in ("submitit", "joblib"):
                raise MachineError(f"The launcher reports: {error}") from None
            if self._has_launched or isinstance(error, OSError):
                raise
            raise InputError(
                f"The sweeper or launcher failed: {describe(error)}\nCheck the ranges, and the "
                "keys under hydra.sweeper and hydra.launcher."
            ) from None

    def _log_ending(self, maximizes: bool) -> None:
        scored = [number for number, (score, _) in self._results.items() if math.isfinite(score)]
        monitor = monitor_of(self._first.recipe)["monitor"]
        if scored and not self._plan.swept & {"recipe", "experiment"}:
            best = (max if maximizes else min)(scored, key=lambda n: self._results[n][0])
            score, overrides = self._results[best]
            values = [t for t in overrides if key_of(t) in self._plan.swept_in(overrides)]
            log.info("Best: job %d, %s %.4g  %s", best, monitor, score, shlex.join(values))
        elif not scored and any(result.has_no_output for result, _ in self._results.values()):
            log.warning("No model gives any output yet, so none is the best. Train for longer.")
        elif self._results and not (scored or self._plan.is_grid):
            log.error("No trial finished with a %s, so the search has no result.", monitor)
        if any(RunFolder(folder).config.is_file() for folder in self._folders):
            roots = [str(short_path(root)) for root in self._roots if root.is_dir()]
            log.info("To compare the jobs: %s", command_line("report", *roots))

    def _status(self) -> int:
        """A search expects some trials to fail."""
        results = [result for result, _ in self._results.values()]
        status = max((result.status for result in results), default=0)
        if self._plan.is_grid or not results or any(result.is_interrupted for result in results):
            return status
        has_finished = any(math.isfinite(result) or result.has_no_output for result in results)
        return 0 if has_finished else status or TrainingError.exit_status


def _set_direction(sweeper: DictConfig, higher_is_better: bool) -> bool:
    """Whether the sweeper maximizes. Optuna's follows the recipe, unless the user has set it."""
    direction = sweeper.get("direction")
    if direction is None:
        return higher_is_better
    if isinstance(direction, Enum):  # the plugin's default; a user's value is text
        sweeper.direction = "maximize" if higher_is_better else "minimize"
    elif direction not in ("maximize", "minimize"):
        raise InputError(
            "A job returns one metric. Set hydra.sweeper.direction to minimize or maximize."
        )
    return bool(sweeper.direction == "maximize")


def _log_result(number: int, result: JobResult) -> None:
    if result.error:
        log.error("Job %d failed: %s", number, result.error)
    elif result.is_interrupted:
        log.info("Job %d was stopped, and is saved.", number)
    else:
        log.info("Job %d finished%s.", number, f" with {result:.4g}" * math.isfinite(result))
