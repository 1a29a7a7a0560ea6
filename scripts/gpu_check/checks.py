"""One check of run.py, other than a race, in an empty folder: CHECK DEVICE"""

import io
import json
import os
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

import steadytrain
from steadytrain.cli import main as command
from steadytrain.distributed.device import has_bf16_units

REPO = Path(__file__).resolve().parents[2]


def say(**results: Any) -> None:
    print(json.dumps(results), flush=True)


def run_tests() -> None:
    """Those that need a second GPU skip themselves."""
    processes = max(min(len(os.sched_getaffinity(0)) // 2, 6), 1)
    results = Path("results.xml").absolute()
    options = [
        "-m",
        "gpu",
        "--skip-missing",
        f"--numprocesses={processes}",
        f"--junitxml={results}",
    ]
    options += ["--dist=worksteal", "-q", "--tb=short", "-p", "no:cacheprovider"]
    signal.signal(signal.SIGINT, lambda *_: None)  # it is for pytest
    done = subprocess.run([sys.executable, "-m", "pytest", *options], cwd=REPO, stdout=sys.stderr)
    cases = list(ElementTree.parse(results).iter("testcase"))
    skipped = [note.get("message") for case in cases for note in case.findall("skipped")]
    failed = {
        f"{case.get('classname')}.{case.get('name')}": note.get("message")
        for case in cases
        for note in (*case.findall("failure"), *case.findall("error"))
    }
    reasons = {reason: skipped.count(reason) for reason in skipped}
    say(passed=len(cases) - len(skipped) - len(failed), skipped=reasons, failed=failed)
    sys.exit(done.returncode)


class Overflow(steadytrain.Hook):
    """Two branches of the first block add 40,000 each, which an fp16 stream cannot hold."""

    @torch.no_grad()
    def on_start(self, trainer: Any) -> None:
        block = trainer.model.blocks[0].requires_grad_(False)
        if is_dit := hasattr(block, "modulation"):
            block.modulation.project.bias.view(6, -1)[[2, 5]] = 1  # the gates
        else:
            block.dropout.p = 0
        for branch in (block.attention, block.mlp if is_dit else block.convolution):
            branch.out.weight.zero_()
            branch.out.bias.fill_(40_000)


def train(recipe: str, device: str) -> None:
    """It has to learn in both half precisions, and to survive an overflow."""
    shared = [f"recipe={recipe}", f"trainer.device={device}", "trainer.log_every=10"]
    shared += ["model.width=32", "model.depth=1"] if device == "cpu" else ["data.workers=2"]
    shared += [] if recipe == "asr_ctc" else ["sampling.steps=2"]
    for precision in ("bf16", "fp16"):
        if precision == "bf16" and device == "cuda" and not has_bf16_units(torch.device(device)):
            say(bf16={"skipped": "this GPU has no units for bf16"})
            continue
        settings = [f"trainer.precision={precision}", f"run.dir={precision}"]
        run = steadytrain.train(*shared, *settings, "trainer.max_steps=40")
        first, last = (run.history[row]["train/loss"] for row in (0, -1))
        skipped = run.summary["skipped_steps"]
        say(**{precision: {"first_loss": first, "last_loss": last, "skipped_steps": skipped}})
        assert last < first and not skipped, f"{recipe} did not learn in {precision}"

    fault = ["trainer.precision=fp16", "stability=none", "hooks.fault._target_=__main__.Overflow"]
    fault += ["stability.heal=true", "optim=adamw", "trainer.max_steps=3", "run.dir=fault"]
    run = steadytrain.train(*shared, *fault)
    with redirect_stdout(io.StringIO()) as printed:
        command(["diagnose", str(run.dir), "--json"])
    report, healed = json.loads(printed.getvalue()), run.summary["healed"]
    say(fault={key: report[key] for key in ("cause", "cure", "replays")} | {"healed": healed})
    assert report["cause"] == "fp16_overflow" and report["verified"], report
    assert healed and not run.summary["skipped_steps"], f"{recipe} was not healed"


if __name__ == "__main__":
    check, device = sys.argv[1:3]
    kind, _, name = check.partition(":")
    if kind == "tests":
        run_tests()
    else:
        train(name, device)
