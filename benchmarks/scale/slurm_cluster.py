"""A real Slurm with two CPUs, on this machine's loopback address and in a folder of its own.

It needs slurmctld, slurmd and the client commands (on Debian: slurmctld slurmd slurm-client). It
has no authentication, so use it only on a machine that you do not share.
"""

import getpass
import ipaddress
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

# Each slurmd listens at its host name. These two are 127.0.0.1 and 127.0.0.2, with no DNS.
_TWO_NODES = ("0x7f000001", "0x7f000002")

_CONFIG = """\
ClusterName=test
SlurmctldHost=localhost({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
NodeName={nodes} CPUs={cpus}
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=graced Nodes=ALL PriorityTier=1 GraceTime=60
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_until(is_done: Callable[[], object], what: str, seconds: float = 600) -> None:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} seconds for {what}.")
        time.sleep(0.5)


@contextmanager
def cluster(folder: Path, node_count: int) -> Iterator[None]:
    """Meanwhile, this process's Slurm commands reach that cluster only.

    Two nodes need root, to give each slurmd a host name in a namespace of its own.
    """
    address = socket.gethostbyname(socket.gethostname())  # where Slurm will listen
    if not ipaddress.ip_address(address).is_loopback:
        raise SystemExit(f"This host's name must resolve to a loopback address, not {address}.")
    (folder / "state").mkdir(parents=True)
    with ExitStack() as held:
        servers = [held.enter_context(socket.create_server((address, 0))) for _ in range(2)]
        ports = [server.getsockname()[1] for server in servers]
    nodes = _TWO_NODES if node_count == 2 else (socket.gethostname().partition(".")[0],)
    settings = _CONFIG.format(
        folder=folder,
        user=getpass.getuser(),
        address=address,
        ports=ports,
        nodes=",".join(nodes),
        cpus=2 // node_count,
    )
    (folder / "slurm.conf").write_text(settings)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    renamed = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec slurmd -D']
    workers = [[*renamed, node] for node in nodes] if node_count == 2 else [["slurmd", "-D"]]
    commands = [["slurmctld", "-D"], *workers]
    daemons = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
    try:
        idle = ["sinfo", "--noheader", "--partition=low", "--states=idle", "--format=%D"]
        wait_until(lambda: output(*idle) == str(node_count), f"Slurm, which logs to {folder}", 60)
        yield
    finally:
        output("scancel", "--me")
        wait_until(lambda: not output("squeue", "--noheader"), "the jobs to end")
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()
