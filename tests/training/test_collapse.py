"""A model that ignores its input is named, and `heal` rescues it."""

import pytest

from helpers import assert_same, hook, read_rows, write_manifest
from steadytrain.training import collapse

QUICK = ["features.mels=24", "model.depth=1", "model.dropout=0", "augment.frequency_masks=0"]
QUICK += ["augment.speeds=[1.0]", "augment.time_masks_per_second=0", "optim.lr=1e-2"]
DEAFENED = [*QUICK, "augment.masks_after_steps=0", "augment.masks_after_epochs=0"]
DEAFENED += ["augment.frequency_masks=200", "augment.frequency_mask_share=1"]
HEAL = "stability.heal=true"


@pytest.fixture(autouse=True)
def _checks_early(monkeypatch):
    monkeypatch.setattr(collapse, "_FIRST_STEP", 60)


def test_masks_that_hide_the_audio_are_named_and_healed(cli):
    deaf = cli.train("asr_ctc", *DEAFENED, steps=80)
    [event] = [event for event in deaf.events if event["kind"] == "collapsed"]
    assert (event["step"], deaf.summary["outcome"]) == (60, "no_progress")
    for text in (deaf.err, deaf.out, (deaf.dir / "report.html").read_text()):
        assert "ignores its audio" in text
    assert "less augmentation, or set stability.heal=true" in deaf.out

    healed = cli.train("asr_ctc", *DEAFENED, HEAL, steps=200)
    [rescue] = healed.summary["rescues"]
    assert "ignores its audio" in rescue["reason"] and healed.summary["collapse"] is None
    assert healed.summary["metrics"]["valid/wer"] < 0.5 < deaf.summary["metrics"]["valid/wer"]


def test_a_rate_that_is_far_too_low_is_raised_and_that_is_kept_on_resume(cli):
    given = [*QUICK, "optim.lr=1e-6", HEAL, "checkpoint.every_steps=20"]
    whole = cli.train("asr_ctc", *given, steps=90)
    assert [rescue["lr"] for rescue in whole.summary["rescues"]] == [8e-3]
    assert whole.summary["collapse"] is None
    cli.train("asr_ctc", *given, *hook("Crash", step=70), steps=90, into="run")
    assert_same(cli.train("asr_ctc", *given, steps=90, into="run").weights, whole.weights)


def test_the_check_leaves_a_healthy_run_as_it_is(cli, monkeypatch):
    checked = cli.train("asr_ctc", *QUICK, "model.dropout=0.1", HEAL, steps=70)
    monkeypatch.setattr(collapse, "_FIRST_STEP", 1000)
    assert_same(
        checked.weights, cli.train("asr_ctc", *QUICK, "model.dropout=0.1", steps=70).weights
    )
    assert "collapse" not in checked.err and not checked.summary["rescues"]


def test_one_transcript_for_all_is_no_evidence(cli, tones, tmp_path):
    same = write_manifest(tmp_path / "m.jsonl", [row | {"text": "do"} for row in read_rows(tones)])
    run = cli.train("asr_ctc", *QUICK, f"data.train={same}", steps=61)
    assert run.status == 0 and run.summary["collapse"] is None


def test_empty_transcripts_are_never_the_best(cli):
    run = cli.train("asr_ctc", "trainer.validate_every=4", steps=12)
    assert run.summary["has_no_output"] and run.summary["best_step"] is None
    assert not (run.dir / "checkpoints/best").exists()
