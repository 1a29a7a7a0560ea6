"""Without --force, a command replaces only its own earlier output. It never replaces an input."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
from PIL import Image

from helpers import REPO

RELEASED = REPO / "tests/released/0.1.0"


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(cli, *command, naming):
    before = snapshot(".")
    done = cli(*command)
    assert done.status == 2
    assert naming in done.err.splitlines()[-1]
    assert snapshot(".") == before
    return done


def put(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.fixture
def dit(cli):
    return shutil.copytree(RELEASED / "dit", "dit", symlinks=True)


@pytest.fixture
def asr(cli):
    return shutil.copytree(RELEASED / "asr_ctc", "asr", symlinks=True)


def test_eval(cli, asr, tones):
    put("data/test.jsonl", tones.read_text())
    Path("link").symlink_to("data")
    scoring = ["eval", asr, "data.test=data/test.jsonl"]
    for out in (["data"], ["link", "--force"], ["asr/results", "--force"]):
        done = assert_refused(cli, *scoring, "--out", *out, naming="among this command's inputs")
        assert "test/wer" in done.out
    assert_refused(cli, "eval", asr, "data.test=data", "--out", "data", "--force", naming="inputs")
    put("mine/test.jsonl", '{"id": "a", "reference": "b"}\n')
    assert_refused(cli, *scoring, "--out", "mine", naming="--force")
    for out in (["mine", "--force"], ["mine"]):
        assert cli(*scoring, "--out", *out).status == 0
        assert len(Path(out[0], "test.jsonl").read_text().splitlines()) == 40


def test_sample(cli, dit):
    sampling = ["sample", dit, "--out", "out", "--per-class", "1"]
    Path("out/7").mkdir(parents=True)
    Image.new("L", (8, 8), 3).save("out/7/0000.png")
    assert_refused(cli, *sampling, naming="out/7/0000.png")
    assert [cli(*sampling, *more).status for more in (["--force"], ["--seed", "1"], [])] == [0] * 3
    Image.new("L", (8, 8), 3).save("out/3/0000.png")
    assert_refused(cli, *sampling, "--seed", "1", naming="out/3/0000.png")


def test_report(cli, dit):
    for name in ("model.safetensors", "metrics.jsonl", "checkpoints/last/state.json"):
        assert_refused(cli, "report", dit, "--out", f"dit/{name}", "--force", naming="inputs")
    put("page.html", "<!doctype html><title>mine</title>")
    assert_refused(cli, "report", dit, "--out", "page.html", naming="--force")
    put("empty.html", "")
    for out in (["page.html", "--force"], ["page.html"], ["empty.html"]):
        assert cli("report", dit, "--out", *out).status == 0


@pytest.mark.parametrize("name", ["tokens.json", "config.json", "model.safetensors"])
def test_export(cli, asr, name):
    exporting = ["export", asr, "--out", "out"]
    for _ in ("into a folder of one's own", "after an edit"):
        put(f"out/{name}")
        assert_refused(cli, *exporting, naming=name)
        assert cli(*exporting, "--force").status == 0
    assert cli(*exporting, "stability=none").status == 0
    assert cli(*exporting).status == 0
    config = json.loads(Path("out/config.json").read_text())
    del config["origin"], config["weights"]  # as 0.2.0 wrote it
    put("out/config.json", json.dumps(config))
    assert_refused(cli, *exporting, naming="holds another model")


@pytest.mark.parametrize(
    "name",
    [
        *("events.jsonl", "launches.json", "report.html", "summary.json", "config.yaml"),
        *("results/valid.jsonl", "previews/step-00000004.png", "checkpoints/best"),
    ],
)
def test_a_new_run_in_a_folder_of_ones_own(cli, name):
    put(f"mine/{name}", "mine: [")
    put("mine/results/notes.txt")
    before = snapshot("mine")
    refused = cli.train("dit", into="mine")
    assert (refused.status, snapshot("mine")) == (2, before)
    assert name in refused.err
    assert cli.train("dit", "--force", into="mine").summary["status"] == "finished"
    assert Path("mine/results/notes.txt").read_text() == "mine"


def test_a_run_never_replaces_its_data(cli, tones):
    put("mine/results/test.jsonl", tones.read_text())
    run = cli.train("asr_ctc", "data.test=mine/results/test.jsonl", "--force", into="mine")
    assert (run.status, Path("mine/results/test.jsonl").read_text()) == (2, tones.read_text())


@pytest.mark.parametrize("left", ["model.safetensors", "checkpoints/best"])
def test_a_copied_run_without_checkpoints_is_not_started_over(cli, left):
    def dropped(folder, names):
        unwanted = {"summary.json", "step-00000006", "last", "best", "model.safetensors"}
        return set() if folder.endswith("best") else unwanted - {Path(left).name}

    shutil.copytree(RELEASED / "dit", "copy", ignore=dropped)
    assert_refused(cli, "train", "run.dir=copy", naming=f"copy/{left}")
    assert cli("train", "run.dir=copy", "--force").status == 0


def test_a_resumed_run_leaves_a_page_that_is_not_its_report(cli, dit):
    put("dit/report.html")
    assert cli("train", "run.dir=dit", "trainer.max_steps=7").status == 0
    assert Path("dit/report.html").read_text() == "mine"


def test_new(cli):
    assert [cli("new", "task").status for _ in range(2)] == [0, 0]
    put("task/task/model.py")
    assert_refused(cli, "new", "task", naming="model.py")
    assert cli("new", "task", "--force").status == 0
    assert "class Mlp" in Path("task/task/model.py").read_text()


def test_version_is_that_of_the_project(cli):
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    assert cli("--version").out == f"steadytrain {project['version']}\n"
