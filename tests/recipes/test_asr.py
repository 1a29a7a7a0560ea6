"""The ASR recipe."""

import json
import shlex
import shutil
import sys

import numpy as np
import pytest
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence

from helpers import assert_same, build, hook, read_rows, tone_words, write_manifest
from steadytrain.config.compose import compose
from steadytrain.data import Clip
from steadytrain.data.speech.utterances import Listed, Utterances, packed
from steadytrain.recipe import load_recipe
from steadytrain_recipes import SPOKEN_DIGITS
from steadytrain_recipes.asr.tokenizer_config import TokenizerConfig
from steadytrain_recipes.asr.tokenizers import BLANK, load_tokenizer

TEXTS = ["naïve café", "the cat sat", "你好 世界", "the café"]


def fit(texts, kind="auto"):
    rows = [(Listed("", "", "", text), Clip("", 0, 1), text) for text in texts]
    return TokenizerConfig(kind=kind).fit(Utterances(next(packed([(0, rows)]))))


@pytest.mark.parametrize("kind", ["char", "word", "sentencepiece"])
def test_tokenizers_round_trip_through_json(kind):
    tokenizer = load_tokenizer(json.loads(json.dumps(fit(TEXTS, kind))))
    for text in TEXTS:
        ids, missing = tokenizer.encode(text)
        assert (tokenizer.decode(ids), missing) == (text, [])
        assert all(BLANK < token < tokenizer.classes for token in ids)
    ids, missing = tokenizer.encode("the z")
    assert (tokenizer.decode(ids), missing) == ("the", ["z"])


def test_auto_takes_words_only_for_a_closed_vocabulary():
    assert fit(TEXTS)["kind"] == "char"
    assert fit(TEXTS * 3)["kind"] == "word"


@pytest.mark.parametrize("kind", ["char", "word", "sentencepiece"])
def test_it_learns_and_transcribes_once_moved(cli, tone_runs, tones, tmp_path, kind):
    run = cli("train", f"run.dir={shutil.copytree(tone_runs(kind), 'run', symlinks=True)}")
    run.dir = tmp_path / "run"
    assert run.summary["metrics"]["valid/wer"] == run.summary["metrics"]["valid/cer"] == 0
    assert "hyp: " in run.out

    (tmp_path / "moved").mkdir()
    shutil.move(run.dir / "model.safetensors", "moved")
    soundfile.write("a é.flac", np.stack([tone_words("mi do fa", 44_100)] * 2, 1), 44_100)
    soundfile.write("b.wav", 0.1 * tone_words("re mi"), 16_000)
    result = cli("transcribe", "moved", "./a é.flac", "gone.wav", "b.wav", "--json")
    assert list(map(json.loads, result.out.splitlines())) == [
        {"path": "./a é.flac", "text": "mi do fa"},
        {"path": "b.wav", "text": "re mi"},
    ]
    assert result.status == 2
    assert "gone.wav" in result.err

    write_manifest(tmp_path / "other.jsonl", [{"audio_filepath": "b.wav", "text": "re xi"}])
    scored = cli("eval", "moved", "data.test=other.jsonl", "--json")
    assert json.loads(scored.out).items() >= {"test/wer": 0.5, "test/cer": 0.2}.items()
    assert "other.jsonl:1" in scored.err
    assert "features.mels was 24" in cli("eval", "moved", "features.mels=40").err


def test_the_suggested_command_works_and_a_moved_run_needs_no_data(cli, tones, tmp_path):
    run = cli.train("asr_ctc", f"data.train={shutil.copy(tones, tmp_path)}")
    _, command, _, audio = shlex.split(run.out.partition("Next: ")[2])
    suggested = cli(command, run.dir, audio)
    assert (suggested.status, audio) == (0, read_rows(tones)[0]["audio_filepath"])
    (tmp_path / "train.jsonl").unlink()
    assert cli(command, run.dir.rename(tmp_path / "moved"), audio).out == suggested.out


@pytest.mark.parametrize("subsampling", [1, 2, 4, 8])
def test_the_output_is_the_same_alone_and_in_any_batch(tones, subsampling):
    recipe, model, _ = build("asr_ctc", tones, f"model.subsampling={subsampling}")
    clips = [torch.randn(length) for length in (1, 159, 3040, 3333, 9000)]
    logits, frames = model.eval()(pad_sequence(clips, True), torch.tensor([len(c) for c in clips]))
    for row, clip in enumerate(clips):
        alone, _ = model(clip[None], torch.tensor([len(clip)]))
        assert frames[row] == alone.shape[1] == recipe.encoder.frames(len(clip))
        torch.testing.assert_close(logits[row, : frames[row]], alone[0], atol=1e-4, rtol=1e-4)


def test_augmentation_depends_on_the_samples_generator_alone(tones):
    dataset = build("asr_ctc", tones)[0].dataset("train")

    def batch(indices, seeds, training=True):
        return dataset.batch(indices, list(map(np.random.default_rng, seeds)), training)

    many = batch([0] * 20, range(20))
    assert len(many["samples"].unique()) == 3
    assert len(many["kept_bins"].unique(dim=0)) > 10
    assert not many["kept_frames"][:, :20].all()
    alone = batch([0], [7])
    assert_same(many["audio"][7, : alone["samples"][0]], alone["audio"][0])
    assert_same(many["kept_bins"][7], alone["kept_bins"][0])
    assert_same(batch([0], [1], False).tensors, batch([0], [2], False).tensors)


def test_speed_perturbation_never_makes_an_utterance_unalignable(cli, tmp_path):
    soundfile.write("a.wav", np.random.default_rng(0).normal(0, 0.1, 16_000), 16_000)
    row = {"audio_filepath": "a.wav", "text": "do re " * 13}  # as many words as frames
    manifest = write_manifest(tmp_path / "m.jsonl", [row] * 4)
    run = cli.train("asr_ctc", f"data.train={manifest}", "augment.speeds=[1.1]")
    assert run.summary["zeroed_samples"] == 0


@pytest.mark.parametrize(("bad", "status"), [(4, 0), (5, 2)])
def test_unalignable_utterances_are_named_and_refused_above_a_tenth(
    cli, tones, tmp_path, bad, status
):
    rows = read_rows(tones)
    for row in rows[:bad]:
        row["text"] = "do " * 40
    run = cli.train("asr_ctc", f"data.train={write_manifest(tmp_path / 'm.jsonl', rows)}")
    assert run.status == status
    assert f"{bad} of 40 train utterances are unalignable" in run.err
    assert f"u3 ({tmp_path}/m.jsonl:4: " in run.err
    assert "needs 79" in run.err
    if status:
        assert "model.subsampling=2" in run.err
        assert "tokenizer.kind" in run.err
    else:
        assert "unalignable" in (run.dir / "train.log").read_text()


def test_a_model_that_emits_only_blanks_is_called_out(cli):
    run = cli.train("asr_ctc", *hook("Rescale", module="output", factor=0), "optim.lr=0")
    assert run.metrics[-1]["train/blank_share"] == run.metrics[-1]["valid/blank_share"] == 1
    assert "warning: The model emits only blanks" in run.err


def test_non_finite_audio_is_skipped_and_named_as_text(cli, tones, tmp_path):
    soundfile.write("nan.wav", np.full(8000, np.nan), 16_000, "FLOAT")
    bad = {"id": "[bold]\x1b[2J%s", "audio_filepath": "nan.wav", "text": "do"}
    manifest = write_manifest(tmp_path / "m.jsonl", [*read_rows(tones), bad])
    run = cli.train("asr_ctc", f"data.train={manifest}", f"data.valid={manifest}", steps=10)
    assert run.summary["skipped_steps"] >= 1
    assert run.summary["metrics"]["valid/non_finite_samples"] == 1
    assert "the loss is not finite for [bold]\\x1b[2J%s" in run.err


@pytest.mark.parametrize("workers", [0, 1])
def test_audio_that_vanishes_mid_run_is_named_with_its_line(cli, other_tones, tmp_path, workers):
    soundfile.write("a.wav", tone_words("do"), 16_000)
    manifest = write_manifest(tmp_path / "m.jsonl", [{"audio_filepath": "a.wav", "text": "do"}])
    data = [f"data.train={manifest}", f"data.valid={other_tones}", f"data.workers={workers}"]
    run = cli.train("asr_ctc", *data, *hook("Delete", path="a.wav"))
    assert run.status == 2
    assert f"over half. The last: {manifest}:1: There is no audio file" in run.err.splitlines()[-1]
    assert (run.dir / "checkpoints/last").is_dir()


def test_a_broken_torchaudio_gets_advice_and_spares_the_dit(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchaudio", None)
    assert "Install both from one source" in cli.train("asr_ctc").err
    assert cli.train("dit").status == 0


def test_the_embedded_corpus_is_small_and_keeps_voices_apart():
    assert sum(file.stat().st_size for file in SPOKEN_DIGITS.rglob("*")) <= 3_000_000
    splits = [read_rows(SPOKEN_DIGITS / f"{name}.jsonl") for name in ("train", "valid", "test")]
    voices = [{row["speaker"] for row in rows} for rows in splits]
    assert list(map(len, voices)) == [50, 8, 8]
    assert len(set.union(*voices)) == 66


def test_text_normalisation_is_stored_with_the_model(cli, tones, tmp_path):
    run = cli.train("asr_ctc", "text.case=lower", "text.punctuation=remove")
    shouted = [row | {"text": f"{row['text'].upper()}!"} for row in read_rows(tones)]
    manifests = tones, write_manifest(tmp_path / "m.jsonl", shouted)
    plain, loud = (cli("eval", run.dir, f"data.test={path}", "--json") for path in manifests)
    assert plain.out == loud.out
    assert cli("eval", run.dir, "text.case=keep").status == 2


def test_a_new_conformers_frames_differ_as_the_audio_does(tones):
    """If they are all nearly alike, CTC settles on a transcript that ignores the audio."""
    recipe = load_recipe(compose(["recipe=asr_ctc", f"data.train={tones}"]))
    recipe.dataset("train")
    audio = torch.tensor(tone_words("do re mi fa")).float()[None]
    seen, model = [], recipe.build_model().eval()
    model.output.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    model(audio, torch.tensor([audio.shape[1]]))
    assert seen[0].var(0).mean() > 0.5 * seen[0].square().mean()


def test_masks_begin_after_their_steps_and_epochs(cli):
    def losses(*settings):
        run = cli.train("asr_ctc", "trainer.log_every=1", *settings, steps=3)
        return [row["train/loss"] for row in run.metrics]

    never = losses("augment.masks_after_steps=0")  # three steps are under two epochs
    late = losses("augment.masks_after_steps=2", "augment.masks_after_epochs=0")
    assert late[:2] == never[:2] and late[2] != never[2]


def test_silence_with_a_transcript_is_not_trained_on(cli, tones, other_tones, tmp_path):
    soundfile.write("silent.wav", [0.0] * 8000, 16_000)
    rows = [*read_rows(tones)[:4], {"audio_filepath": "silent.wav", "text": "do"}]
    data = [f"data.train={write_manifest(tmp_path / 'm.jsonl', rows)}", f"data.valid={other_tones}"]
    run = cli.train("asr_ctc", *data)
    assert run.summary["unreadable_samples"] == 1 and "silent.wav is silent" in run.err


def test_masked_frames_give_a_new_conformer_no_huge_gradient(cli):
    def norm(*overrides):
        run = cli.train(
            "asr_ctc",
            "model.depth=3",
            "augment.masks_after_steps=0",
            "augment.masks_after_epochs=0",
            *overrides,
            steps=1,
        )
        return read_rows(run.dir / "metrics.jsonl")[0]["train/grad_norm"]

    masked = norm("augment.time_masks_per_second=5", "augment.time_mask_frames=50")
    assert masked < 5 * norm("augment.time_masks_per_second=0")
