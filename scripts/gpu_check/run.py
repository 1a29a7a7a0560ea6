"""Check steadytrain on this machine's GPU, and write the results as one JSON file.

Each check is a process of its own, which prints its results as lines of JSON. So one that fails or
runs out of time costs only its own results.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from steadytrain._util.files import write_json

REPO = Path(__file__).resolve().parents[2]
RECIPES, RACED = ("asr_ctc", "dit", "speech_dit"), ("dit", "asr_ctc")
# These are not timed, so they run together. `compile` fills the compiler's cache for the races.
UNTIMED = ["tests", *(f"train:{r}" for r in RECIPES), *(f"compile:{r}" for r in RACED)]
TIMED = [f"race:{recipe}" for recipe in RACED]
MINUTES = {"cuda": 8.75, "cpu": 20.0}
SHARE_OF_UNTIMED = 0.45
NEEDS = {"tests": ("pytest", "xdist", "hypothesis", "filelock")}


def run(check: str, args: argparse.Namespace, deadline: float) -> dict[str, Any]:
    if missing := [name for name in NEEDS.get(check, ()) if not find_spec(name)]:
        return {"status": "skipped", "reason": f"{', '.join(missing)} is not installed"}
    started, result = time.monotonic(), {"status": "passed"}
    with tempfile.TemporaryDirectory() as scratch:
        out, err = Path(scratch, "out"), Path(scratch, "err")
        is_race = check.startswith(("race", "compile"))
        module = "benchmarks.speed.gpu" if is_race else "scripts.gpu_check.checks"
        command = [sys.executable, "-m", module, check, args.device, *args.modes]
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(REPO)]))
        offline = {"HF_HUB_OFFLINE": "1", "TMPDIR": scratch, "PYTHONPATH": path}
        with out.open("w") as stdout, err.open("w") as stderr:
            process = subprocess.Popen(
                command,
                cwd=scratch,
                env=os.environ | offline,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            if process.wait(max(deadline - started, 0)):
                result = {"status": "failed", "error": err.read_text()[-3000:]}
        except subprocess.TimeoutExpired:
            result = {"status": "out of time"}
            if check == "tests":  # when interrupted, pytest reports those that it has run
                os.killpg(process.pid, signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(12)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the processes that it started
            process.wait()
        lines = [line for line in out.read_text().splitlines() if line.startswith("{")]
    found = {key: value for line in lines for key, value in json.loads(line).items()}
    seconds = round(time.monotonic() - started)
    print(f"{check}: {result['status']}, in {seconds} s", flush=True)
    return result | {"seconds": seconds} | found


def main() -> int:
    started, checks = time.monotonic(), [*UNTIMED, *TIMED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=MINUTES, default="cuda", help="cpu runs small sizes")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--only", nargs="+", default=["*"], help=f"globs of: {' '.join(checks)}")
    modes = ["eager", "compiled"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes, help="of the races")
    parser.add_argument("--minutes", type=float, help="the limit on the whole; 8.75 on a GPU")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To try the script itself: make gpu-check DEVICE=cpu")
    if not (chosen := [c for c in checks if any(fnmatchcase(c, glob) for glob in args.only)]):
        parser.error(f"--only matches no check. Choose from: {' '.join(checks)}")
    limit, on_gpu = 60 * (args.minutes or MINUTES[args.device]), args.device == "cuda"
    report: dict[str, Any] = {"torch": torch.__version__, "device": args.device, "checks": {}}
    report["gpus"] = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]

    def note(check: str, result: dict[str, Any]) -> None:
        report["checks"][check], report["seconds"] = result, round(time.monotonic() - started)
        write_json(report, args.out)

    args.out.parent.mkdir(parents=True, exist_ok=True)
    untimed, timed = ([check for check in part if check in chosen] for part in (UNTIMED, TIMED))
    deadline = started + limit * (SHARE_OF_UNTIMED if timed else 1)
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache)
        with ThreadPoolExecutor(len(UNTIMED) if on_gpu else 1) as pool:
            results = pool.map(lambda check: run(check, args, deadline), untimed)
            for check, result in zip(untimed, results, strict=True):
                note(check, result)
        for number, check in enumerate(timed):
            now = time.monotonic()
            note(check, run(check, args, now + (started + limit - now) / (len(timed) - number)))
    print(f"Wrote {args.out}")
    return any(r["status"] not in ("passed", "skipped") for r in report["checks"].values())


if __name__ == "__main__":
    sys.exit(main())
