"""The tasks of a Slurm job, or of submitit's local one, as the ranks of a run."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from steadytrain._util.process import environment_kept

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
