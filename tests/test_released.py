"""What each release stored must open in this one. scripts/store_release.py made the files."""

import json
import shutil
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import load_file

import steadytrain
from helpers import REPO, read_rows
from steadytrain.stability.nested import tensors_in

RELEASES = sorted((REPO / "tests/released").glob("[0-9]*"))
RUNS = [config.parent for release in RELEASES for config in sorted(release.glob("*/config.yaml"))]


def name(path):
    return path.relative_to(REPO / "tests/released").as_posix()


@pytest.mark.parametrize("run", RUNS, ids=name)
def test_the_model_computes_what_it_did(run):
    stored = load_file(run.with_suffix(".safetensors"))
    expected = stored.pop("output")
    inputs = {key.removeprefix("input."): tensor for key, tensor in stored.items()}
    found = tensors_in(steadytrain.load(run, "trainer.device=cpu")(**inputs))[0]
    assert expected.std() > 1e-3
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("run", RUNS, ids=name)
def test_the_run_is_reported_and_goes_on(cli, run, tmp_path):
    shutil.copytree(run, tmp_path / "run", symlinks=True)
    assert cli("report", "run").status == 0
    assert "finished</span> at step 6" in (tmp_path / "run/report.html").read_text()
    resumed = cli("train", "run.dir=run", "trainer.max_steps=7")
    assert resumed.status == 0, resumed.err
    assert "Resuming after step 6" in resumed.err
    *before, last = read_rows(tmp_path / "run/metrics.jsonl")
    assert before == read_rows(run / "metrics.jsonl")
    assert last["valid/loss"] == pytest.approx(before[-1]["valid/loss"], rel=0.05)


@pytest.mark.parametrize("release", RELEASES, ids=name)
def test_the_incident_replays_to_its_diagnosis(cli, release):
    stored = json.loads((release / "incident/report.json").read_text())
    found = json.loads(cli("diagnose", release / "incident", "trainer.device=cpu", "--json").out)
    assert found["cause"] == stored["cause"] == "fp16_overflow"
    assert found["origin"]["module"] == stored["origin"]["module"]
    assert found["verified"] == stored["verified"]


def test_this_release_is_stored():
    assert version("steadytrain") in [run.parent.name for run in RUNS]
