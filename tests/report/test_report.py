"""report.html, and Weights & Biases."""

import json
import re
from html.parser import HTMLParser

import pytest

from helpers import hook, read_rows, small, write_manifest

MARKUP = '<script>alert(1)</script> </td><img/src="//x"> &amp; $x$ {{7*7}}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.links, self.text = path.read_text(), [], [], ""
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


@pytest.mark.charts
def test_a_speech_report_marks_errors_and_keeps_markup_as_text(cli, tones, tmp_path):
    rows = [row | {"id": f"<b>{row['id']}", "text": MARKUP} for row in read_rows(tones)[:3]]
    test = write_manifest(tmp_path / "test.jsonl", rows)
    settings = [f"data.test={test}", "trainer.log_every=1", "scoring.normalizer=none"]
    run = cli.train("asr_ctc", *settings, into="<i>$run$")
    page = Page(run.dir / "report.html")
    assert MARKUP in page.text and "<b>u1" in page.text and "trainer.log_every=1" in page.text
    assert "del" in page.tags and not {"script", "img", "link"} & set(page.tags)
    assert all(link.startswith(("#", "file://")) for link in page.links)
    for title in ("Loss", "Gradient norm", "Learning rate", "Throughput", "headroom", "blocks.1"):
        assert title in page.text
    assert page.tags.count("svg") == page.tags.count("figure") >= 6
    assert "report.html" in run.out and run.metrics[0]["time/samples_per_second"] > 0


@pytest.mark.charts
def test_incidents_cures_marks_and_grids(cli):
    settings = ["trainer.precision=fp16", "stability=none", *hook("LargeBranches", after_step=9)]
    settings += ["stability.heal=true", "trainer.validate_every=20", "trainer.log_every=5"]
    run = cli.train("dit", *settings, steps=40)
    page, cure = Page(run.dir / "report.html"), run.summary["healed"][0]["cure"][0]
    assert "fp16_overflow" in page.text and cure in page.text and "Loss scale" in page.text
    assert re.search(r"Vertical rules:.*healed", page.text) and "stroke: #19a34a" in page.source
    assert sum(link.startswith("data:image/png") for link in page.links) == 2


def test_a_run_that_failed_or_was_killed_has_a_report(cli):
    failed = cli.train("dit", "optim.lr=1e35", "stability.on_bad_step=raise")
    assert failed.status == 3 and "failed" in Page(failed.dir / "report.html").text
    run = cli.train("dit", "trainer.log_every=1")
    (run.dir / "summary.json").unlink()
    with (run.dir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "tra')
    assert cli("report", run.dir).status == 0
    assert "unfinished at step 4" in Page(run.dir / "report.html").text


@pytest.mark.crashes
def test_a_failing_report_does_not_fail_the_run(cli, monkeypatch):
    monkeypatch.setattr("steadytrain.report.charts.Chart.svg", lambda *_: 1 / 0)
    run = cli.train("dit")
    assert run.status == 0 and "report could not be written" in run.err


@pytest.mark.charts
def test_a_sweep_and_listed_runs_are_compared(cli, tones, tmp_path):
    settings = [*small("dit", tones), "trainer.max_steps=2", "run.dir=sweep", "seed=3,4"]
    assert "steadytrain report sweep" in cli("train", *settings, "--multirun").err
    assert cli("report", "sweep").status == 0
    page = Page(tmp_path / "sweep/report.html")
    assert "2 runs" in page.text and re.search(r"seed\s*3\s*4", page.text)
    assert cli("report", "sweep/0", cli.train("asr_ctc").dir).status == 0
    assert "Validation WER" in Page(tmp_path / "report.html").text
    assert "holds no run" in cli("report", "nowhere").err


def test_weights_and_biases_offline_across_a_resume(cli, monkeypatch, tmp_path):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    settings = ["wandb.project=tones", "wandb.mode=offline", "trainer.log_every=1"]
    cli.train("dit", *settings, *hook("Signal", step=2, name="SIGUSR1"), into="run")
    run = cli.train("dit", *settings, into="run")
    wandb.teardown()
    files = sorted(run.dir.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(run.dir / 'wandb/id').read_text()}.wandb"}
    stored = b"".join(file.read_bytes() for file in files)
    assert json.dumps(run.metrics[-1]["train/loss"]).encode() in stored and b"valid/loss" in stored
    assert list(run.dir.glob("wandb/offline-run-*/files/media/images/*.png"))


@pytest.mark.parametrize(
    ("suffix", "shown"),
    [
        (".gif", '<img src="data:image/gif'),
        (".mp4", "<video"),
        (".txt", "&lt;b&gt;"),
        (".xyz1", ".xyz1"),
    ],
)
def test_a_preview_of_any_type_is_in_the_report(cli, suffix, shown):
    run = cli.train("dit", steps=1)
    (grid,) = run.dir.glob("previews/*")
    grid.rename(grid.with_suffix(suffix)).write_text("<b>")
    assert cli("report", run.dir).status == 0
    assert shown in (run.dir / "report.html").read_text()
