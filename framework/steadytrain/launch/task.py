"""One job of `steadytrain train`, in whichever process runs it, and what it tells the user."""

import logging
import math
import shlex
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from omegaconf import DictConfig

from steadytrain.errors import MachineError, SteadytrainError, TrainingError, describe, printable
from steadytrain.launch.hydra_job import in_launch_folder, job_of, runtime_path
from steadytrain.launch.job import Job, launch
from steadytrain.report.logs import console_log
from steadytrain.report.summary import closing_words, competing_score

log = logging.getLogger(__name__)


class JobResult(float):
    """The monitored metric, since sweepers want a float. Without one, the worst value possible."""

    status = 0
    """As an exit status."""
    error: str | None = None
    is_interrupted = has_no_output = False


class Abort(BaseException):
    """Ends a sweep inside a job. Hydra would go on to the next job after an `Exception`."""

    def __init__(self, error: Exception | None = None) -> None:
        self.error = error


class Callbacks:
    """Passes each of Hydra's events, such as `on_job_end`, on to `hydra.callbacks`."""

    def __init__(self, config: DictConfig) -> None:
        self._all = list(map(instantiate, config.hydra.callbacks.values()))

    def __getattr__(self, event: str) -> Callable[..., None]:
        if not event.startswith("on_"):
            raise AttributeError(event)
        return partial(self._notify, event)

    def _notify(self, event: str, **arguments: Any) -> None:
        for callback in reversed(self._all) if event.endswith("_end") else self._all:
            try:
                getattr(callback, event)(**arguments)
            except Exception as error:  # as in Hydra, it does not stop the job
                log.warning("%s.%s raised %r", type(callback).__name__, event, error)


@dataclass
class Task:
    """The function that Hydra calls for each job."""

    maximizes: bool
    has_ranks: bool
    """Whether the command itself runs on several ranks."""
    job: Job | None = None
    """A single run's. A job of a sweep is made from the config that Hydra gives."""
    is_in_process: bool = True
    """False if the launcher starts other processes."""

    def __call__(self, config: DictConfig) -> JobResult:
        with console_log(prints=not logging.getLogger().handlers):
            try:
                # The sweep has checked its jobs' folders against the swept keys alone.
                result = self._run(self.job or replace(job_of(config), swept_keys=()))
            except Exception as error:
                if self.has_ranks:  # the other ranks may not have met it
                    raise Abort(error) from None
                if not isinstance(error, SteadytrainError):
                    raise
                log.error("%s", error)  # the other jobs of a sweep may be fine
                result = self._result(None, error)
            finally:
                if not (self.job or HydraConfig.get().job.chdir):
                    with suppress(OSError):  # Hydra made it, and a refused job leaves nothing
                        runtime_path(HydraConfig.get(), "output_dir").rmdir()
        if result.is_interrupted and self.is_in_process and not self.job:
            raise Abort
        return result

    def _run(self, job: Job) -> JobResult:
        folder, shown = job.folder, short_path(job.folder.path)
        job.owns_process = True

        def resume(*overrides: str) -> str:
            if job.ranks.size > 1:
                return f"launch it again with {shlex.join([f'run.dir={shown}', *overrides])}"
            return command_line("train", f"run.dir={shown}", *overrides)

        try:
            summary = launch(job)
        except TrainingError as error:
            advice = "The last checkpoint holds only finite values. To go on from it"
            if job.ranks.is_main:
                log.error("%s%s", error, f"\n{advice}: {resume(*error.cure)}" * error.can_go_on)
            return self._result(None, error)
        except Exception as error:
            if isinstance(error, SteadytrainError) or not job.has_started:
                raise
            advice = f"\nTo go on once that is fixed: {resume()}" * bool(folder.checkpoints.steps())
            raise MachineError(
                f"{describe(error)}\nThe traceback is in {shown / folder.log.name}{advice}"
            ) from error
        except KeyboardInterrupt:
            if folder.checkpoints.steps():
                log.info("To go on from the last checkpoint: %s", resume())
            raise
        result = self._result(competing_score(summary))
        result.is_interrupted = summary["status"] == "interrupted"
        result.has_no_output = summary["status"] == "finished" and summary["has_no_output"]
        if job.ranks.is_main and result.is_interrupted:
            log.info("To go on: %s", resume())
        elif job.ranks.is_main:
            following = command_line(*job.recipe.next_command(str(shown)))
            with in_launch_folder():
                print(printable(closing_words(summary, shown, following)), flush=True)
        return result

    def _result(self, score: float | None, error: SteadytrainError | None = None) -> JobResult:
        worst = -math.inf if self.maximizes else math.inf
        result = JobResult(worst if score is None else score)
        if error:
            result.status, result.error = error.exit_status, str(error)
        return result


def command_line(*arguments: str) -> str:
    """Ready to paste, also where the virtual environment is not active."""
    program = Path(sys.argv[0])
    is_off_path = program.name == "steadytrain" and not shutil.which("steadytrain")
    return shlex.join(
        [str(short_path(program.absolute())) if is_off_path else "steadytrain", *arguments]
    )


def short_path(path: Path) -> Path:
    with in_launch_folder():
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
