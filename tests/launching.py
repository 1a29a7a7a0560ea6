"""Start real processes under torchrun."""

import os
import socket
import subprocess
import sys

from helpers import CRASH_WARNINGS, REPO


def torchrun(folder, *arguments, **variables):
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
    path = os.pathsep.join([str(REPO / "tests"), str(REPO / "benchmarks")])
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables
    return subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def finished(process):
    try:
        return without_crashes(process.communicate(timeout=400)[0].decode())
    finally:
        process.terminate()


def without_crashes(log):
    assert not any(warning in log for warning in CRASH_WARNINGS), log
    return log


def on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
