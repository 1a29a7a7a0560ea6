"""Under submitit, save before the job is requeued. Its own handler would exit without saving."""

import logging
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from steadytrain._util.signals import StopSignals
from steadytrain.distributed.config import ParallelConfig
from steadytrain.distributed.process_group import joined
from steadytrain.distributed.ranks import Ranks
from steadytrain.distributed.slurm import as_rank, submitit_executor, task_variables
from steadytrain.errors import MachineError

log = logging.getLogger(__name__)


class HydraJob:
    """This process's part in a job, whichever launcher started it."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.exit_status: int | None = None
        """Set if the job will start again, or was cancelled."""

    def signals(self) -> StopSignals:
        return StopSignals(also=[_warning_signal()] if submitit_executor() else [])

    def requeue_after(self, received: str) -> None:
        """Once the run is saved. Every rank calls it."""
        if submitit_executor():
            status, refusal = self.ranks.share(_requeue(received) if self.ranks.is_main else None)
            if refusal:
                raise MachineError(refusal)
            # An error status from another task could make Slurm end the job before it is requeued.
            self.exit_status = status if self.ranks.is_main or status is None else 0


@contextmanager
def hydra_job(config: ParallelConfig) -> Iterator[HydraJob]:
    """A job that will start again exits the process: a result would tell submitit it is over."""
    job = None
    try:
        with as_rank(task_variables() if submitit_executor() else {}), joined(config) as ranks:
            yield (job := HydraJob(ranks))
    except MachineError:  # Slurm may have ended another task first
        if submitit_executor() == "slurm" and _slurm_is_ending_the_job():
            raise SystemExit(0) from None
        raise
    if job.exit_status is not None:
        raise SystemExit(job.exit_status)


def _requeue(received: str) -> tuple[int | None, str | None]:
    """The status to exit with, and the reason if submitit refuses."""
    from submitit.core.utils import UncompletedJobError

    warning = _warning_signal()
    # Pre-emption and scancel both send SIGTERM. Requeueing would undo the second.
    is_preempted = received == "SIGTERM" and submitit_executor() == "slurm"
    if submitit_executor() == "slurm" and _slurm_is_ending_the_job():
        return 0, None
    handler = signal.getsignal(warning)
    if callable(handler) and (is_preempted or received == warning.name):
        try:
            handler(warning, None)
        except SystemExit as requeued:
            log.info("The job is requeued, and will resume from there.")
            return int(requeued.code or 0), None
        except UncompletedJobError as error:
            return None, f"{error} Raise hydra.launcher.max_num_timeout, and launch it again."
        except subprocess.SubprocessError as error:
            return None, f"The job could not be requeued: {error} Launch it again to resume."
    return None, None


def _warning_signal() -> signal.Signals:
    import submitit

    return signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]


def _slurm_is_ending_the_job() -> bool:
    """Then Slurm has requeued it already, or it is cancelled."""
    import submitit

    job = submitit.JobEnvironment().job_id  # SLURM_JOB_ID may stand for the whole array
    try:
        state = subprocess.check_output(["squeue", "--noheader", "--format=%T", f"--jobs={job}"])
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("Slurm did not tell the job's state, so it is taken to be running: %s", error)
        return False
    return state.split() != [b"RUNNING"]
