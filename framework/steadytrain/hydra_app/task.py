"""The function that Hydra calls for each job, in whichever process the launcher starts."""

import logging
import math
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from steadytrain.config.hydra_state import runtime_path
from steadytrain.current_job import current_folder, current_overrides, in_launch_folder
from steadytrain.distributed.requeueing import HydraJob, hydra_job
from steadytrain.errors import MachineError, SteadytrainError, TrainingError, describe, printable
from steadytrain.hydra_app.messages import closing_words, command_line, short_path
from steadytrain.jobs import JobLoader
from steadytrain.recipe import Recipe
from steadytrain.report.logs import console_log
from steadytrain.store.run_folder import RunFolder, monitored
from steadytrain.training.launch import launch_job

log = logging.getLogger(__name__)


class JobResult(float):
    """To a sweeper, the monitored metric: the worst value possible if the job has none."""

    status = 0
    """As an exit status."""
    error: str | None = None
    is_interrupted = False


class Abort(BaseException):
    """Ends a sweep inside a job. Hydra would go on to the next job after an `Exception`."""

    def __init__(self, error: Exception | None = None) -> None:
        self.error = error


@dataclass
class Task:
    jobs: JobLoader
    typed: Sequence[str] | None = None
    """A single run's overrides. A sweep's jobs get theirs from Hydra."""
    maximizes: bool = False
    is_in_process: bool = True
    """False if the launcher starts other processes."""
    has_ranks: bool = False
    """Whether the command itself runs on several."""

    def __call__(self, config: DictConfig) -> JobResult:
        with console_log(prints=not logging.getLogger().handlers):
            try:
                result = self._run(config)
            except Exception as error:
                if self.has_ranks:  # the other ranks may not have met it
                    raise Abort(error) from None
                if not isinstance(error, SteadytrainError):
                    raise
                log.error("%s", error)  # the other jobs of a sweep may be fine
                result = self._failure(error)
        if result.is_interrupted and self.is_in_process and self.typed is None:
            raise Abort
        return result

    def _run(self, config: DictConfig) -> JobResult:
        try:
            with in_launch_folder():
                recipe = self.jobs.recipe_of(config)
            recipe.config.run.dir = current_folder(recipe)
            with hydra_job(recipe.config.trainer) as job:
                return self._train(recipe, job)
        finally:
            if self.typed is None and not HydraConfig.get().job.chdir:
                with suppress(OSError):  # Hydra made it, and a refused job leaves nothing behind
                    runtime_path(HydraConfig.get(), "output_dir").rmdir()

    def _train(self, recipe: Recipe[Any], job: HydraJob) -> JobResult:
        ranks, folder = job.ranks, RunFolder(recipe.config.run.dir)
        shown = short_path(folder.path)

        def resume(*overrides: str) -> str:
            if ranks.size > 1:
                return f"launch it again with {shlex.join([f'run.dir={shown}', *overrides])}"
            return command_line("train", f"run.dir={shown}", *overrides)

        overrides = current_overrides() if self.typed is None else self.typed
        try:
            summary = launch_job(recipe, folder, job, overrides, owns_process=True)
        except TrainingError as error:
            if ranks.is_main and error.can_go_on:
                advice = "The last checkpoint holds only finite values. To go on from it"
                log.error("%s\n%s: %s", error, advice, resume(*error.cure))
            elif ranks.is_main:
                log.error("%s", error)
            return self._failure(error)
        except Exception as error:
            if isinstance(error, SteadytrainError) or not (
                ranks.is_main and folder.has_failed_with(error, recipe.config)
            ):
                raise
            advice = f"\nTo go on once that is fixed: {resume()}" * bool(folder.checkpoints.steps())
            raise MachineError(
                f"{describe(error)}\nThe traceback is in {shown / folder.log.name}{advice}"
            ) from error
        except KeyboardInterrupt:
            if folder.checkpoints.steps():
                log.info("To go on from the last checkpoint: %s", resume())
            raise
        result = self._result(monitored(summary))
        result.is_interrupted = summary["status"] == "interrupted"
        if result.is_interrupted and job.exit_status is None:
            log.info("To go on: %s", resume())
        elif ranks.is_main and not result.is_interrupted:
            words = closing_words(summary, shown, recipe.next_command(str(shown)))
            print(printable(words), flush=True)
        return result

    def _result(self, score: float | None) -> JobResult:
        worst = -math.inf if self.maximizes else math.inf
        return JobResult(worst if score is None else score)

    def _failure(self, error: SteadytrainError) -> JobResult:
        result = self._result(None)
        result.status, result.error = error.exit_status, str(error)
        return result
