"""Stop a two-task job in each way that Slurm does, and compare its end with an unbroken job's.

The jobs start by Hydra's launcher, and by the sbatch script of docs/guides/distributed.md.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import REPO
from benchmarks.scale.slurm_cluster import cluster, output, wait_until
from kills import outcome, steps_logged
from steadytrain import Hook, StepResult, Trainer
from steadytrain._util.signals import StopSignals

STEPS, SECONDS_TO_SAVE = 200, 10
# No periodic checkpoint, so a job can resume only from what it saved when it was stopped.
SETTINGS = ["recipe=dit", f"trainer.max_steps={STEPS}", "checkpoint.every_steps=1000"]
SETTINGS += ["trainer.log_every=1", "hooks.pause._target_=benchmarks.scale.under_slurm.Pause"]
EVENTS = ("preempted", "preempted_with_grace", "timed_out", "cancelled")


class Pause(Hook):
    """Makes a run last long enough to be stopped, and as slow to stop as a large one is."""

    def on_step(self, trainer: Trainer, result: StepResult) -> None:
        time.sleep(float(os.environ["PAUSE_SECONDS"]))  # the weights' file would store an argument

    def state_dict(self) -> dict[str, Any]:
        if StopSignals.active and StopSignals.active.received:
            time.sleep(SECONDS_TO_SAVE)
        return {}


def documented_script() -> str:
    """Without its line of resources, which this machine lacks."""
    page = (REPO / "docs/guides/distributed.md").read_text()
    script = re.findall(r"```sh\n(#!/bin/bash\n.*?)```", page, re.DOTALL)[0]
    return re.sub(r"#SBATCH --nodes.*\n", "", script)


def start(way: str, event: str, nodes: int, folder: Path) -> "tuple[Path, subprocess.Popen[bytes]]":
    """The run's folder, and the process that submits it."""
    # Slurm sends the warning 120 to 150 seconds before the limit: here after 30 to 60.
    minutes, pause = (3, 0.3) if event == "timed_out" else (30, 0.05)
    partition = "graced" if event == "preempted_with_grace" else "low"
    os.environ["PAUSE_SECONDS"] = str(pause)
    folder.mkdir()
    if way == "launcher":
        keys: dict[str, object] = {"nodes": nodes, "tasks_per_node": 2 // nodes}
        keys |= {"timeout_min": minutes, "partition": partition}
        command = ["steadytrain", "train", *SETTINGS, "run.dir=run", "--multirun"]
        command += ["hydra/launcher=submitit_slurm"]
        command += [f"hydra.launcher.{key}={value}" for key, value in keys.items()]
    else:
        (folder / "train.sbatch").write_text(documented_script())
        command = ["sbatch", f"--nodes={nodes}", f"--ntasks-per-node={2 // nodes}"]
        command += [
            f"--time={minutes}",
            f"--partition={partition}",
            "train.sbatch",
            "run/0",
            *SETTINGS,
        ]
    with (folder / "submit.log").open("wb") as log:
        return folder / "run/0", subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)


def run_job(way: str, event: str, nodes: int, folder: Path) -> Path:
    run, submitter = start(way, event, nodes, folder)
    try:
        wait_until(lambda: steps_logged(run) >= STEPS // 4, f"the first steps of {run}", 180)
        if event.startswith("preempted"):
            urgent = ["--partition=high", "--ntasks=2", "--output=/dev/null", "--wrap=sleep 1"]
            output("sbatch", *urgent)
        elif event == "cancelled":
            output("scancel", "--me")
        wait_until(lambda: not output("squeue", "--noheader"), f"the end of {run}")
        # submitit learns of a cancellation from sacct, and this cluster keeps no accounts.
        if event != "cancelled":
            assert submitter.wait(60) == 0, (folder / "submit.log").read_text()
    finally:
        submitter.kill()
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, choices=[1, 2], default=1, help="two need root")
    parser.add_argument("--ways", nargs="+", choices=["launcher", "sbatch"])
    parser.add_argument("--events", nargs="+", choices=EVENTS, default=EVENTS)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for runs and logs")
    args = parser.parse_args()
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(args.keep or scratch).absolute()
        with cluster(root / "slurm", args.nodes):
            unbroken = run_job("sbatch", "unbroken", args.nodes, root / "unbroken")
            assert "2 cpu processes" in (unbroken / "train.log").read_text()
            for way in args.ways or ["launcher", "sbatch"]:
                for event in args.events:
                    run = run_job(way, event, args.nodes, root / f"{way}-{event}")
                    passed &= report(f"{way}, {event}", run, unbroken, event == "cancelled")
    sys.exit(not passed)


def report(case: str, run: Path, unbroken: Path, is_cancelled: bool) -> bool:
    log = (run / "train.log").read_text()
    saved = re.findall(r"Saved step (\d+), and stopped on (\w+)", log)
    resumed = re.findall(r"Resuming after step (\d+)", log)
    is_finished = (run / "model.safetensors").exists()
    is_same = is_finished and outcome(run) == outcome(unbroken)
    stops = ", ".join(f"{step} on {signal}" for step, signal in saved) or "nothing"
    ending = f"identical weights and metrics: {is_same}" if is_finished else "not finished"
    print(f"{case}: saved step {stops}; resumed {len(resumed)} times; {ending}", flush=True)
    if is_cancelled:
        return len(saved) == 1 and not resumed
    return is_same and bool(saved) and resumed == [step for step, _ in saved]


if __name__ == "__main__":
    main()
