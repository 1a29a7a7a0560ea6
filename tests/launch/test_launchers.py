"""The real joblib and submitit plugins, and srun's tasks. A benchmark has a real Slurm."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import REPO, Result, assert_same, hook, small, write_files
from launching import finished, on_loopback, torchrun
from steadytrain.distributed.device import ParallelConfig
from steadytrain.distributed.ranks import Ranks
from steadytrain.errors import MachineError
from steadytrain.launch.slurm import job_ranks, requeue, task_variables

STEP = {
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "7",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_NODELIST": "gpu-a[07-08,11],gpu-b3",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
}


@pytest.fixture(autouse=True)
def _workers_find_the_rigs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPO / "tests/fixtures"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def test_joblib_runs_jobs_in_other_processes_as_the_command_would(cli):
    from joblib.externals.loky import get_reusable_executor

    write_files({"own/experiment/mine.yaml": "data: {workers: 1}\nstability: {on_bad_step: raise}"})
    settings = ["experiment=mine", "--config-dir", "own"]
    launcher = ["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    try:
        sweep = cli.train("dit", *settings, "optim.lr=1e30,5e-3", *launcher)
    finally:
        get_reusable_executor().shutdown()
    assert sweep.status == 3
    assert "Job 0 failed" in sweep.err and "Best: job 1" in sweep.err
    assert f"process {os.getpid()} " not in (sweep.dir / "1/.steadytrain.lock").read_text()
    assert_same(Result(0, "", "", sweep.dir / "1").weights, cli.train("dit", *settings).weights)


def test_submitit_requeues_a_job_of_two_tasks_which_ends_as_an_unbroken_one(cli, tones):
    # Job 1 gets the warning as step 3 begins. Its folder is named by the time of the launch.
    settings = [*small("dit", tones), "trainer.max_steps=5", "trainer.log_every=1"]
    settings += [*hook("Signal", name="SIGUSR2", rank=1), "hooks.Signal.step=99,3"]
    settings += ["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"]
    done = cli("train", *settings, "run.dir=at/${now:%H%M%S}", "-m")
    assert done.status == 0, done.err
    (sweep,) = Path("at").iterdir()
    log = (sweep / "1/train.log").read_text()
    assert "on 2 cpu processes" in log
    assert "Saved step 3, and stopped on SIGUSR2" in log and "Resuming after step 3" in log
    unbroken, requeued = (Result(0, "", "", sweep / job) for job in "01")
    assert_same(requeued.weights, unbroken.weights)
    assert requeued.untimed == unbroken.untimed


def test_the_slurm_launcher_needs_slurm_and_reports_its_refusal(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    launcher = ["-m", "hydra/launcher=submitit_slurm", "hydra.launcher.nodes=3"]
    assert "There is no sbatch" in cli.train("dit", *launcher).err
    for name in ("sbatch", "srun"):
        program(
            name,
            'while read l; do echo "$l"; done < "$1" > seen; echo "no such partition" >&2; exit 1',
        )
    refused = cli.train("dit", *launcher)
    assert refused.status == 3 and "no such partition" in refused.err
    for line in ("--nodes=3", "--requeue", "--signal=USR2@120"):
        assert f"#SBATCH {line}\n" in Path("seen").read_text()


def program(name, script):
    write_files({f"bin/{name}": f"#!/bin/sh\n{script}\n"})
    Path("bin", name).chmod(0o755)


@pytest.fixture
def in_slurm_job(cli, monkeypatch, tmp_path):
    """As inside submitit's job. Returns a function that sets the state that squeue reports."""
    variables = {"SUBMITIT_EXECUTOR": "slurm", "SUBMITIT_FOLDER": ".", "SLURM_JOB_ID": "41"}
    for name, value in (variables | {"PATH": str(tmp_path / "bin")}).items():
        monkeypatch.setenv(name, value)
    before = signal.signal(signal.SIGUSR2, lambda *_: sys.exit(255))  # as submitit's, on requeueing
    yield lambda state: program("squeue", f"echo {state}")
    signal.signal(signal.SIGUSR2, before)


@pytest.mark.parametrize(
    ("received", "state", "status"),
    [
        ("SIGUSR2", "RUNNING", 255),  # near the time limit
        ("SIGTERM", "RUNNING", 255),  # pre-empted, with time of grace
        ("SIGTERM", "COMPLETING", 0),  # cancelled, or requeued by Slurm
        ("SIGUSR2", "COMPLETING", 0),
        ("SIGINT", "RUNNING", None),
    ],
)
def test_only_a_job_that_slurm_is_not_ending_requeues_itself(in_slurm_job, received, state, status):
    in_slurm_job(state)
    assert requeue(received, Ranks()) == status


def test_a_job_that_submitit_no_longer_requeues_fails(in_slurm_job):
    from submitit.core.utils import UncompletedJobError

    def refuse(*_):
        raise UncompletedJobError("Job not requeued because: timed-out too many times.")

    in_slurm_job("RUNNING")
    signal.signal(signal.SIGUSR2, refuse)
    with pytest.raises(MachineError, match="max_num_timeout"):
        requeue("SIGUSR2", Ranks())


@pytest.mark.parametrize(
    ("state", "raised"), [("RUNNING", MachineError), ("COMPLETING", SystemExit)]
)
def test_losing_a_rank_is_no_result_while_slurm_ends_the_job(in_slurm_job, state, raised):
    in_slurm_job(state)
    with pytest.raises(raised), job_ranks(ParallelConfig()):
        raise MachineError("Another process of the run ended")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["5", "7", "1", "2", "gpu-a07"]),
        ({"SLURM_NODEID": "3", "SLURM_LOCALID": "0"}, ["5", "7", "0", "1", "gpu-a07"]),
        ({"SLURM_STEP_NODELIST": "r[1-2]n[03-04]"}, ["5", "7", "1", "2", "r1n03"]),
        ({"SLURM_GPUS_PER_TASK": "1", "MASTER_ADDR": "ib0"}, ["5", "7", "0", "1", "ib0"]),
        ({"SLURM_STEP_NUM_TASKS": None}, []),  # a batch script
        ({"SLURM_STEP_NUM_TASKS": "1"}, []),
        ({"SLURM_PTY_PORT": "4000"}, []),
        ({"WORLD_SIZE": "16"}, []),  # torchrun under srun
    ],
)
def test_ranks_come_from_slurms_variables(monkeypatch, changes, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    for name, value in (STEP | changes).items():
        if value:
            monkeypatch.setenv(name, value)
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"]
    assert [value for name, value in task_variables().items() if name in names] == expected


def test_tasks_of_srun_share_a_search_or_train_alone_if_their_overrides_differ(cli, tones):
    settings = ["train", *small("dit", tones), "trainer.max_steps=2", "trainer.timeout_minutes=2"]
    search = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "seed=range(9999)"]
    commands = [[*settings, *search], [*settings, "run.dir=alone${oc.env:SLURM_PROCID}"]]
    script = f"from steadytrain.cli import main\nfor c in {commands}: assert main(c) == 0"
    step = STEP | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1"}
    step |= {"MASTER_PORT": on_loopback()[1].partition("=")[2]}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env=os.environ | step | {"SLURM_PROCID": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        for rank in "01"
    ]
    outputs = list(map(finished, tasks))
    assert [task.returncode for task in tasks] == [0, 0], outputs
    (sweep,) = Path("runs").iterdir()
    assert all("on 2 cpu processes" in (sweep / f"{n}/train.log").read_text() for n in range(3))
    assert "Best: job" in outputs[0] and "Best: job" not in outputs[1]
    assert all("fp32 on cpu" in Path(f"alone{rank}/train.log").read_text() for rank in "01")


def test_ranks_save_and_stop_when_a_signal_kills_torchrun(cli, tones):
    train = ["-m", "steadytrain", "train", *small("dit", tones), "trainer.max_steps=400"]
    train += ["run.dir=run", *hook("SignalParent", step=3, name="SIGUSR1")]
    process = torchrun(".", *on_loopback(), "--nproc-per-node=2", *train)
    output = finished(process)  # which lasts until the ranks close its pipe
    assert process.returncode == -signal.SIGUSR1
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["status"], summary["stopped_on"]) == ("interrupted", "the end of torchrun"), (
        output
    )
    assert Path(f"run/checkpoints/step-{summary['step']:08d}").is_dir()


def test_a_launcher_in_swept_experiment_files_is_not_ignored(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    on_slurm = "defaults:\n  - override /hydra/launcher: submitit_slurm\n"
    files = {"a": on_slurm, "b": on_slurm, "here": "seed: 1"}
    write_files({f"own/experiment/{name}.yaml": text for name, text in files.items()})
    for options, message in [
        (["experiment=a,b", "-m"], "There is no sbatch"),
        (["experiment=a,here", "-m"], "differ in hydra.launcher"),
        (["experiment=a"], "no effect without --multirun"),
    ]:
        refused = cli.train("dit", "--config-dir", "own", *options)
        assert refused.status == 2 and message in refused.err
