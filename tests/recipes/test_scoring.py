"""Normalisation, error counts, named test sets, and the report's worst utterances."""

import base64
import io
import json
import re
import shutil

import pytest
import soundfile

import steadytrain
from helpers import read_rows, renamed, small, write_manifest
from steadytrain import Losses
from steadytrain.data import TextConfig
from steadytrain_recipes.asr.normalizers import load_normalizer
from steadytrain_recipes.asr.scoring import score_transcripts
from steadytrain_recipes.asr_ctc import AsrCtc


def scored(reference, hypothesis, name="none"):
    normalizer = load_normalizer(name, lambda: {"colour": "color"})
    records = [{"id": "a", "reference": reference, "hypothesis": hypothesis}]
    return score_transcripts(records, name, normalizer, False)


@pytest.mark.parametrize(
    ("name", "errors"), [("none", 6), ("simple", 4), ("whisper_basic", 3), ("whisper_english", 0)]
)
def test_each_normaliser(name, errors):
    scores = scored(
        "Well, Mr. Hall's colour [noise] is 2.", "well mister hall's color is two", name
    )
    (record,) = scores.records
    assert (record["errors"], record["normalizer"], scores.notes) == (
        errors,
        name,
        {"normalizer": name},
    )
    assert record["reference"].startswith("Well,")


def test_the_simple_one_keeps_the_vowels_of_indic_scripts():
    assert scored("नमस्ते।", "नमस्त", "simple").metrics["wer"] == 1
    assert scored("नमस्ते।", "नमस्ते", "simple").metrics["wer"] == 0


def test_edits_are_counted_by_kind():
    scores = scored("a b c d e f g", "a x c e f g y z")
    expected = {"substitutions": 1, "deletions": 1, "insertions": 2}
    assert scores.metrics.items() >= expected.items() <= scores.records[0].items()


@pytest.mark.parametrize("reference", ["今天天气很好 ok", "今天 天气 很 好 ok"])
def test_without_spaces_each_character_is_a_word(reference):
    metrics = scored(reference, "今天天汽很好ok").metrics
    assert (metrics["wer"], metrics["cer"]) == (1 / 7, 1 / 8)


def test_eval_normalises_both_sides_and_names_how(cli, tone_runs, tones, tmp_path):
    rows = [row | {"text": f"{row['text'].title()}!", "speaker": "ann"} for row in read_rows(tones)]
    command = ["eval", tone_runs(), write_manifest(tmp_path / "m.jsonl", rows), "--out", "out"]
    plain = json.loads(cli(*command, "--json", "--normalizer", "none").out)
    assert (plain["test/wer"], plain["test/normalizer"]) == (1, "none")
    assert json.loads(cli(*command, "--json").out)["test/wer"] == 0
    assert re.search(
        r"test/normalizer +whisper_basic", cli(*command, "scoring.normalizer=whisper_basic").out
    )
    assert read_rows(tmp_path / "out/test.jsonl")[0]["speaker"] == "ann"
    assert "set scoring.normalizer" in cli(*command, "text.punctuation=remove").err


def test_named_test_sets_are_scored_apart(cli, tone_runs, other_tones, tmp_path):
    other = renamed(other_tones, tmp_path, do="ut")
    scores = json.loads(cli("eval", tone_runs(), other_tones, other, "--json", "--out", "out").out)
    assert scores["test/train/wer"] == 0 < scores["test/renamed/wer"] and "valid/wer" not in scores
    sets = [f"data.test_sets.clean={other_tones}", f"data.test_sets.other=[{other},{other}]"]
    run = cli.train("asr_ctc", *sets, steps=1)
    assert len(read_rows(run.dir / "results/test-other.jsonl")) == 80
    assert {"test/clean/wer", "test/other/wer"} < run.summary["metrics"].keys()
    assert "Worst utterances: test/other" in (run.dir / "report.html").read_text()
    assert "test/other: 80 samples" in cli("check", *cli.small("asr_ctc"), *sets).out
    assert "test/other/wer" in cli("eval", run.dir).out
    assert "data.test_sets.NAME=PATH" in cli.train("asr_ctc", "data.test.clean=a").err
    assert "letters, digits" in cli.train("asr_ctc", "data.test_sets={a/b:a}").err


@pytest.mark.charts
def test_cer_picks_the_best_and_the_report_ranks_by_it_and_plays(cli, tone_runs, tones, tmp_path):
    rows = read_rows(tones)[:2]
    shutil.copy(rows[0]["audio_filepath"], "a.wav")
    rows[0] |= {"id": "letters", "audio_filepath": "a.wav", "text": rows[0]["text"] + "xxxxxxxx"}
    rows[1] |= {"id": "words", "text": rows[1]["text"] + " x x"}
    data = [f"data.train={tones}", f"data.valid={write_manifest(tmp_path / 'm.jsonl', rows)}"]
    start = [f"run.init_from={tone_runs()}", "optim.lr=0", "trainer.max_steps=1", *data]
    run = steadytrain.train("recipe=asr_ctc", *start, "scoring.metric=cer")
    assert (
        run.summary["monitor"] == "valid/cer" and run.score == run.summary["metrics"]["valid/cer"]
    )
    state = json.loads((run.dir / "checkpoints/best/state.json").read_text())
    assert state["progress"]["best"][0][0][0] == run.score
    page = (run.dir / "report.html").read_text()
    assert page.index("<td>letters") < page.index("<td>words") and "Characters: <del>" in page
    assert "data:audio" not in page and f'src="{(tmp_path / "a.wav").as_uri()}#t=0,' in page
    assert cli("report", run.dir, "--audio").status == 0
    page = (run.dir / "report.html").read_text()
    sounds = re.findall(r'src="data:audio/mpeg;base64,([^"]*)', page)
    played = soundfile.info(io.BytesIO(base64.b64decode(sounds[0])))
    assert len(sounds) == 2 and played.duration == pytest.approx(
        soundfile.info("a.wav").duration, abs=0.1
    )


class WithRecords(AsrCtc):
    def losses(self, model, batch):
        records = [{"id": name, "reference": "a b", "hypothesis": "a"} for name in batch.ids]
        return Losses(super().losses(model, batch).values, records=records * (not model.training))


class WithoutOutputs(AsrCtc):
    def losses(self, model, batch):
        return Losses(super().losses(model, batch).values)


class OnlyCallsSuper(AsrCtc):
    def losses(self, model, batch):
        return super().losses(model, batch)


def test_a_subclass_with_its_own_losses_decodes_no_more_than_asked(cli, tones):
    limits = ["trainer.max_steps=1", "trainer.decode_samples=2", f"data.valid={tones}"]
    run = steadytrain.train(*small("asr_ctc", tones), *limits, recipe=OnlyCallsSuper)
    assert run.summary["metrics"]["valid/decoded_samples"] == 2


def test_losses_may_still_return_records_or_only_values(cli, tones):
    def wer(recipe):
        run = steadytrain.train(*small("asr_ctc", tones), "trainer.max_steps=1", recipe=recipe)
        return run.summary["metrics"]["valid/wer"]

    assert wer(WithRecords) == 0.5 != wer(WithoutOutputs) == wer(None)


def test_case_is_removed_by_the_rules_of_the_references_language():
    turkish = ["Irmak ak\u0131yor", "İyi"]
    simple = load_normalizer("simple", dict, turkish)
    assert list(map(simple, turkish)) == ["\u0131rmak ak\u0131yor", "iyi"]
    assert load_normalizer("simple", dict, ["It is"])("It is İzmir, Maße |") == "it is izmir maße"


def test_upper_case_writes_no_two_letters_alike():
    small = [chr(n) for n in range(0x2000) if chr(n).islower() and chr(n) != "ς"]
    small = [letter for letter in small if TextConfig().normalize(letter) == letter]
    assert len(set(map(TextConfig(case="upper").normalize, small))) == len(small)
