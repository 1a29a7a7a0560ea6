"""No file holds a secret from the environment, and an export holds nothing about the corpus."""

import os
from pathlib import Path

import pytest
import yaml

import steadytrain
from helpers import assert_same, fine_tune, hook, read_rows, write_files, write_manifest

SECRET = "s3cr3t-value-of-mine"
NOTIFIER = """
    from steadytrain import Hook

    class Notify(Hook):
        def __init__(self, url: str, fails: bool = False):
            self.url, self.fails = url, fails

        def on_step(self, trainer, result):
            assert "s3cr3t" in self.url
            if self.fails:
                raise ConnectionError(f"{self.url} does not answer")
"""


@pytest.fixture
def notifies(cli, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    write_files({"notifier.py": NOTIFIER})
    return ["hooks.notify._target_=notifier.Notify"]


def holding(text, *folders):
    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return [str(file) for file in files if text.encode() in file.read_bytes()]


@pytest.mark.parametrize("given", ["${oc.env:MY_TOKEN}", "bot-${oc.env:MY_TOKEN}/send", SECRET])
def test_no_file_holds_it_and_the_run_resumes_exactly(cli, notifies, given):
    settings = [*notifies, f"hooks.notify.url={given}", "checkpoint.every_steps=2"]
    settings += hook("BadValue", module="blocks.0", value=3e38, backward=False, steps=[1])
    whole = cli.train("dit", *settings, into="whole")
    assert whole.summary["skipped_steps"] == 1 and list(whole.dir.glob("incidents/*"))
    cli.train("dit", *settings, *hook("Crash", step=3), into="broken")
    (resumed := cli("train", "run.dir=broken", "hooks.Crash=null")).dir = Path("broken")
    assert resumed.status == 0, resumed.err
    assert_same(resumed.weights, whole.weights)
    assert cli("export", "whole", "--out", "out").status == 0
    assert not holding(SECRET, "whole", "broken", "out")


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("run7-${oc.env:TRIAL}", "run7-${oc.env:TRIAL}"),
        ("run7-${wandb.entity}", "run7-p${oc.env:TRIAL}"),
        ("run7-${recipe.name}", "run7-dit"),
        ("run7-${oc.env:MY_TOKEN}", "run7-${oc.env:MY_TOKEN}"),
    ],
)
def test_a_short_value_is_hidden_only_where_it_was_read(cli, notifies, monkeypatch, given, stored):
    monkeypatch.setenv("TRIAL", "7")
    run = cli.train("dit", "wandb.entity=p${oc.env:TRIAL}", f"wandb.name={given}", steps=1)
    assert yaml.safe_load((run.dir / "config.yaml").read_text())["wandb"]["name"] == stored
    assert (os.environ["TRIAL"], os.environ["MY_TOKEN"]) == ("7", SECRET)


def test_an_error_that_quotes_it_is_stored_without_it(cli, notifies):
    url = ["hooks.notify.url=${oc.env:MY_TOKEN}", "hooks.notify.fails=true"]
    run = cli.train("dit", *notifies, *url)
    assert "${oc.env:MY_TOKEN} does not answer" in run.summary["error"]
    assert not holding(SECRET, run.dir)


def test_without_the_variable_a_run_loads_and_resuming_names_it(cli, notifies, monkeypatch):
    run = cli.train("dit", *notifies, "hooks.notify.url=${oc.env:MY_TOKEN}")
    monkeypatch.delenv("MY_TOKEN")
    assert steadytrain.load(run.dir).sample(per_class=1, classes=["0"])
    resumed = cli("train", f"run.dir={run.dir}", "trainer.max_steps=5")
    assert resumed.status == 2 and "MY_TOKEN" in resumed.err


@pytest.mark.parametrize("recipe", ["asr_ctc", "speech_dit"])
def test_a_speech_export_has_no_path_speaker_or_transcript(cli, tones, tmp_path, recipe):
    rows = [row | {"speaker": f"Dr Private {n % 4}"} for n, row in enumerate(read_rows(tones))]
    rows = [row | {"text": f"do re mi {row['text']}"} for row in rows]
    manifest = write_manifest(tmp_path / "patients.jsonl", rows)
    run = cli.train(recipe, f"data.train={manifest}", "data.hold_out=speakers", steps=1)
    assert cli("export", run.dir, "--out", "out").status == 0
    for private in (str(tmp_path), str(tones.parent), "patients", "Private", "do re mi"):
        assert not holding(private, "out"), private
    assert "no data to score" in cli("eval", "out").err


@pytest.mark.parametrize("kind", ["safetensors", "diffusers"])
def test_an_export_of_a_lora_has_no_caption(cli, pipeline, captioned, kind):
    settings = [*fine_tune(pipeline("flux"), captioned), "data.valid=null", "run.dir=run"]
    assert cli("train", *settings).status == 0
    assert cli("export", "run", "--out", "out", "--format", kind).status == 0
    assert not holding("red square", "out") and not holding(str(captioned), "out")
