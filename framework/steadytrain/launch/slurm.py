"""Slurm and submitit: their tasks as the ranks of a run, and saving before a job is requeued."""

import logging
import os
import re
import signal
import subprocess
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from steadytrain._util.process import environment_kept
from steadytrain._util.signals import StopSignals
from steadytrain.distributed.device import ParallelConfig
from steadytrain.distributed.process_group import joined
from steadytrain.distributed.ranks import Ranks
from steadytrain.errors import MachineError

log = logging.getLogger(__name__)

_FIRST_PORT, _PORTS = 20_000, 12_000  # below those that Linux hands to outgoing connections
_BINDS_GPUS = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_NTASKS_PER_GPU")


def submitit_executor() -> str | None:
    """`slurm` or `local`, inside a job that submitit runs."""
    return os.environ.get("SUBMITIT_EXECUTOR") if "SUBMITIT_FOLDER" in os.environ else None


def task_variables() -> dict[str, str]:
    """What torchrun would set for this task. Empty unless it is one of several."""
    given = os.environ
    if "WORLD_SIZE" in given:
        return {}
    if submitit_executor() == "local":
        rank, size = given["SUBMITIT_LOCAL_GLOBALID"], given["SUBMITIT_LOCAL_NTASKS"]
        found = _variables(rank, size, rank, size, "127.0.0.1", given["SUBMITIT_LOCAL_JOB_ID"])
    # A batch script has SLURM_NTASKS too, and is one process. So is the shell of `srun --pty`.
    elif "SLURM_STEP_NUM_TASKS" in given and "SLURM_PTY_PORT" not in given:
        found = _of_slurm_step(given)
    else:
        return {}
    return found if int(found["WORLD_SIZE"]) > 1 else {}


@contextmanager
def as_rank(variables: Mapping[str, str]) -> Iterator[None]:
    """Tasks share a node, so each takes the threads of its own CPUs only."""
    if not variables:
        yield
        return
    threads = torch.get_num_threads()
    with environment_kept():
        os.environ.update(variables)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def _of_slurm_step(given: Mapping[str, str]) -> dict[str, str]:
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", given["SLURM_STEP_TASKS_PER_NODE"])  # 8(x3),4
    by_node = [count for count, nodes in counts for _ in range(int(nodes or 1))]
    local = given["SLURM_LOCALID"], by_node[int(given["SLURM_NODEID"])]
    if any(name in given for name in _BINDS_GPUS) and torch.cuda.device_count() == 1:
        local = "0", "1"  # each task sees only its own GPU
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", given["SLURM_STEP_NODELIST"]).split(",")[0]
    step = f"{given['SLURM_JOB_ID']}.{given['SLURM_STEP_ID']}"
    return _variables(
        given["SLURM_PROCID"], given["SLURM_STEP_NUM_TASKS"], *local, first_host, step
    )


def _variables(
    rank: str, size: str, local_rank: str, local_size: str, host: str, job: str
) -> dict[str, str]:
    port = _FIRST_PORT + zlib.crc32(job.encode()) % _PORTS
    return {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", host),
        "MASTER_PORT": os.environ.get("MASTER_PORT", str(port)),
    }


@contextmanager
def job_ranks(config: ParallelConfig) -> Iterator[Ranks]:
    """Join the job's other processes, whichever launcher started them."""
    try:
        with as_rank(task_variables() if submitit_executor() else {}), joined(config) as ranks:
            yield ranks
    except MachineError:  # Slurm may have ended another task first
        if submitit_executor() == "slurm" and _slurm_is_ending_the_job():
            raise SystemExit(0) from None
        raise


def stop_signals() -> StopSignals:
    """submitit's own handler would exit without saving, so its signal is taken over."""
    return StopSignals(also=[_warning_signal()] if submitit_executor() else [])


def requeue(received: str, ranks: Ranks) -> int | None:
    """Once the run is saved. Returns a status to exit with, if the job is requeued or cancelled."""
    if not submitit_executor():
        return None
    status, refusal = ranks.share(_requeue(received) if ranks.is_main else None)
    if refusal:
        raise MachineError(refusal)
    # An error status from another task could make Slurm end the job before it is requeued.
    return status if ranks.is_main or status is None else 0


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
