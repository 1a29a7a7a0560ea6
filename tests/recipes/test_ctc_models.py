"""The CTC models of transformers: their outputs, their heads, and their way back."""

import json
import shlex
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

import steadytrain
from helpers import Result, assert_same, read_rows, renamed, tone_words
from speech_models import write_ctc, write_mms
from steadytrain.testing import check_recipe

CLIPS = [torch.tensor(tone_words(text)).float() for text in ("do re mi fa", "mi do")]


@pytest.fixture
def train(cli, tones, tmp_path):
    def launch(*overrides, steps=1, into="run"):
        done = cli(
            "train", *settings(tones), f"trainer.max_steps={steps}", f"run.dir={into}", *overrides
        )
        return Result(done.status, done.out, done.err, tmp_path / into)

    return launch


def settings(tones):
    data = [f"data.train={tones}", "data.batch_seconds=5", "doctor.enabled=false"]
    return ["recipe=asr_ctc", "model=wav2vec2", "model.pretrained=hf", "trainer.device=cpu", *data]


def piped(folder, clip):
    recognise = transformers.pipeline("automatic-speech-recognition", str(folder), device="cpu")
    return recognise(clip.numpy())["text"].split()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("wav2vec2-bert", {"add_adapter": True}),
        ("parakeet_ctc", {}),
        ("lasr_ctc", {}),
        ("wav2vec2-conformer", {}),
        ("sew", {}),
        ("wav2vec2", {"add_adapter": True, "num_adapter_layers": 1}),
    ],
)
def test_logits_and_loss_equal_those_of_transformers(cli, tones, tmp_path, kind, options):
    original, extractor, tokenizer = write_ctc(tmp_path / "hf", kind, **options)
    ours = steadytrain.load("hf", "trainer.device=cpu", f"data.test={tones}")
    dataset = ours.recipe.dataset("test")
    for index in range(4):
        batch, utterance = dataset.batch([index], [None], False), dataset.utterances[index]
        clip = dataset.waveform(utterance.clip)
        inputs = extractor(
            clip.numpy(), sampling_rate=16_000, return_tensors="pt", return_attention_mask=True
        )
        labels = tokenizer(utterance.text, add_special_tokens=False, return_tensors="pt").input_ids
        with torch.no_grad():
            expected = original(**inputs, labels=labels)
            loss = ours.recipe.losses(ours.model, batch).values[0]
        logits, frames = ours(clip[None], torch.tensor([len(clip)]))
        torch.testing.assert_close(logits, expected.logits.roll(1, -1), atol=1e-4, rtol=0)
        assert frames == batch["frames"]
        assert float(loss) == pytest.approx(float(expected.loss.nan_to_num(posinf=0)), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("wav2vec2", ["model.lora_rank=2"]),
        ("wav2vec2", ["tokenizer.kind=word"]),
        ("wav2vec2-bert", ["model.lora_rank=2", "tokenizer.kind=sentencepiece"]),
        ("parakeet_ctc", []),
        ("parakeet_ctc", ["tokenizer.kind=char"]),
    ],
)
def test_the_export_runs_in_a_pipeline(train, cli, tones, tmp_path, kind, overrides):
    write_ctc(tmp_path / "hf", kind)
    polish = f"data.train={renamed(tones, tmp_path, mi='łą')}"
    run = train(polish, "optim.lr=1e-3", *overrides)
    assert run.status == 0, run.err
    done = cli("export", "run", "--out", "out", "--format", "transformers")
    assert done.status == 0, done.err
    assert not any("lora" in name for name in load_file("out/model.safetensors"))
    ours, clip = steadytrain.load("run"), CLIPS[0][:15_900]  # no frame of it is half padding
    assert piped("out", clip) == ours.transcribe(clip, 16_000).split() != []
    again = steadytrain.load("out")
    assert again.recipe.tokenizer.labels == ours.recipe.tokenizer.labels
    inputs = pad_sequence(CLIPS, True), torch.tensor([len(clip) for clip in CLIPS])
    torch.testing.assert_close(again(*inputs), ours(*inputs), atol=1e-4, rtol=0)
    added = [n for n, label in enumerate(again.recipe.tokenizer.labels) if "ł" in label.lower()]
    assert added


@pytest.mark.parametrize("kind", ["wav2vec2", "parakeet_ctc"])
def test_missing_letters_join_the_head_and_change_no_transcript(train, tones, tmp_path, kind):
    write_ctc(tmp_path / "hf", kind)
    run = train(f"data.train={renamed(tones, tmp_path, mi='mółę')}", "optim.lr=0")
    assert "Added 3 tokens to the head" in run.err and "lacks" not in run.err
    before, after = steadytrain.load("hf"), steadytrain.load("run")
    tokenizer, text = after.recipe.tokenizer, "DO MÓŁĘ" if kind == "wav2vec2" else "do mółę"
    assert "".join(tokenizer.labels[n] for n in tokenizer.encode(text)[0]).strip() == text
    for clip in CLIPS:
        assert after.transcribe(clip, 16_000) == before.transcribe(clip, 16_000) != ""


def test_mms_starts_from_a_languages_adapter_and_trains_only_that(train, cli, tmp_path):
    write_mms(tmp_path / "hf")
    original = transformers.AutoModelForCTC.from_pretrained("hf")
    original.load_adapter("pol")
    values = transformers.Wav2Vec2FeatureExtractor()(
        CLIPS[0], sampling_rate=16_000, return_tensors="pt"
    )
    logits, _ = steadytrain.load("hf", "model.language=pol")(
        CLIPS[0][None], torch.tensor([len(CLIPS[0])])
    )
    torch.testing.assert_close(logits, original(**values).logits.detach(), atol=1e-4, rtol=0)

    run, before = train("model.language=pol", "optim.lr=1e-2"), original.wav2vec2.state_dict()
    changed = {
        name for name, t in run.weights.items() if name in before and not t.equal(before[name])
    }
    assert len(changed) > 4 and all("adapter_layer" in n or "masked" in n for n in changed)
    assert cli("export", "run", "--out", "out", "--format", "transformers").status == 0
    assert piped("out", CLIPS[0]) == steadytrain.load("run").transcribe(CLIPS[0], 16_000).split()
    assert "Did you mean 'pol'" in train("model.language=pl", into="other").err


def test_a_model_with_batch_norm_keeps_the_contract(cli, tones, tmp_path):
    write_ctc(tmp_path / "hf", "parakeet_ctc")
    assert check_recipe(*settings(tones), "optim.lr=1e-2", overfit_to=0.7) is None


def test_a_warm_start_takes_the_model_and_its_learning_rate(train, cli, tones, tmp_path):
    write_ctc(tmp_path / "hf", "wav2vec2")
    first = train("model.lora_rank=2", "optim.lr=1e-2")
    (tmp_path / "hf").rename(tmp_path / "gone")
    command = ["train", "recipe=asr_ctc", "run.init_from=run", f"data.train={tones}"]
    shown = cli(*command, "--cfg", "job").out
    assert "lr: 5.0e-05" in shown == cli(*command, "model=wav2vec2", "--cfg", "job").out
    assert cli(*command, "optim.lr=0", "trainer.max_steps=1", "run.dir=next").status == 0
    assert_same(load_file("next/model.safetensors"), first.weights)


def test_the_command_in_the_message_converts_a_pickled_checkpoint(train, cli, tmp_path):
    model = write_ctc(tmp_path / "h f", "wav2vec2")[0]
    (tmp_path / "h f/model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "h f/pytorch_model.bin")
    refused = train("model.pretrained=h f")
    program, _, code, *arguments = shlex.split(refused.err.splitlines()[-1])
    assert (refused.status, program) == (2, "python")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["-c", *arguments])
        exec(code, {})
    assert train("model.pretrained=h f").status == 0


def test_eval_and_transcribe_take_a_checkpoint_and_write_nothing_into_it(cli, tones, tmp_path):
    write_ctc(tmp_path / "hf", "wav2vec2")
    files = sorted((tmp_path / "hf").iterdir())
    scored = cli("eval", "hf", tones, "--json", "--normalizer", "simple", "--out", "results")
    assert json.loads(scored.out)["test/normalizer"] == "simple"
    heard = map(json.loads, cli("transcribe", "hf", tones, "--json").out.splitlines())
    results = read_rows(tmp_path / "results/test.jsonl")
    assert {r["id"]: r["text"] for r in heard} == {r["id"]: r["hypothesis"] for r in results}
    assert cli("eval", "hf", tones).status == 0 and sorted((tmp_path / "hf").iterdir()) == files
    assert "Give a manifest" in cli("eval", "hf").err
    (tmp_path / "hf/vocab.json").unlink()
    assert "cannot transcribe yet" in cli("eval", "hf", tones).err
    (tmp_path / "hf/config.json").write_text('{"model_type": "bert"}')
    assert "a model of type bert" in cli("eval", "hf", tones).err


def test_a_conformer_has_no_transformers_form(cli, tone_runs):
    refused = cli("export", tone_runs(), "--out", "out", "--format", "transformers")
    assert refused.status == 2 and "--format onnx" in refused.err
