"""What each release stored must open in this one. scripts/store_release.py made the files."""

import json
import shutil
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import load_file

import steadytrain
from helpers import REPO, read_rows
from steadytrain._util.tensors import tensors_in

RELEASES = sorted((REPO / "tests/released").glob("[0-9]*"))
RUNS = [config.parent for release in RELEASES for config in sorted(release.glob("*/config.yaml"))]
WHOLE = [run for run in RUNS if run.with_suffix(".safetensors").exists()]
LORAS = [run for run in RUNS if run not in WHOLE]
INCIDENTS = [incident for release in RELEASES for incident in sorted(release.glob("*incident"))]
EXPORTS = [export for release in RELEASES for export in sorted(release.glob("exports/*"))]


def name(path):
    return path.relative_to(REPO / "tests/released").as_posix()


def moved(run):
    """The overrides that say where a LoRA's base and data are now."""
    inputs = run.parent / "inputs" / run.name
    return [f"model.pretrained={inputs}/base", f"data.train={inputs}/data"] * inputs.exists()


@pytest.mark.parametrize("stored", [*LORAS, *EXPORTS], ids=name)
def test_an_adapter_or_export_scores_as_its_run_did(cli, stored):
    run = stored if stored in RUNS else stored.parents[1] / stored.name
    result = cli("eval", stored, *moved(run), "trainer.device=cpu", "--json", "--out", "scored")
    expected = json.loads((run / "summary.json").read_text())["metrics"]["valid/loss"]
    assert json.loads(result.out)["valid/loss"] == pytest.approx(expected, rel=1e-3), result.err


@pytest.mark.parametrize("run", WHOLE, ids=name)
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
    settings = moved(run) and [*moved(run), "run.accept_data_change=true"]
    resumed = cli("train", "run.dir=run", "trainer.max_steps=7", *settings)
    assert resumed.status == 0, resumed.err
    assert "Resuming after step 6" in resumed.err
    *before, last = read_rows(tmp_path / "run/metrics.jsonl")
    assert before == read_rows(run / "metrics.jsonl")
    assert last["valid/loss"] == pytest.approx(before[-1]["valid/loss"], rel=0.05)


@pytest.mark.parametrize("incident", INCIDENTS, ids=name)
def test_the_incident_replays_to_its_diagnosis(cli, incident):
    stored = json.loads((incident / "report.json").read_text())
    settings = moved(incident.with_name(incident.name.removesuffix("_incident")))
    found = json.loads(cli("diagnose", incident, *settings, "trainer.device=cpu", "--json").out)
    assert found["cause"] == stored["cause"] == "fp16_overflow"
    assert found["origin"]["module"] == stored["origin"]["module"]
    assert found["verified"] == stored["verified"]


def test_this_release_is_stored():
    assert version("steadytrain") in [run.parent.name for run in RUNS]
