"""scripts/gpu_check/run.py, at the sizes of DEVICE=cpu. The whole of it would take minutes."""

import json
import sys

import pytest

from gpu_check import run as gpu_check


@pytest.fixture
def check(tmp_path, monkeypatch):
    def run(*options):
        out = tmp_path / "out.json"
        monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--device=cpu", f"--out={out}", *options])
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        return gpu_check.main(), json.loads(out.read_text())["checks"]

    return run


def test_it_trains_heals_and_races(check):
    status, found = check("--only", "train:dit", "race:dit", "--modes", "eager")
    assert status == 0, found
    trained, raced = found["train:dit"], found["race:dit"]["eager"]
    assert all(trained[p]["last_loss"] < trained[p]["first_loss"] for p in ("bf16", "fp16"))
    assert trained["fault"]["cure"][0] == "stability.fp32_residual=true"
    assert (
        min(
            raced["speed_over_peer"],
            raced["guard_cost"],
            raced["ours"]["mfu"],
            raced["ours"]["peak_memory_mb"],
        )
        > 0
    )


def test_it_keeps_its_time_and_skips_what_is_missing(check, monkeypatch):
    monkeypatch.setitem(gpu_check.NEEDS, "tests", ["no_such_package"])
    status, found = check("--only", "tests", "race:asr_ctc", "--minutes=0.001")
    assert (status, found["race:asr_ctc"]["status"]) == (1, "out of time")
    assert found["tests"] == {"status": "skipped", "reason": "no_such_package is not installed"}
