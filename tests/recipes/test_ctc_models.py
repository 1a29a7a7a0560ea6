"""The CTC models of transformers: their outputs, their heads, and their way back."""

import json
import shlex
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence

import steadytrain
from helpers import Result, assert_same, read_rows, renamed, tone_words
from speech_models import VOCABULARY, write_ctc, write_mms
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
    assert "lr: auto" in shown == cli(*command, "model=wav2vec2", "--cfg", "job").out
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


def references(run):
    return {
        word
        for row in read_rows(run.dir / "results/valid.jsonl")
        for word in row["reference"].split()
    }


def test_the_rates_follow_the_alphabet_and_a_resumed_run_keeps_them(train, tones, tmp_path):
    def rates(*overrides, into):
        run = train(*overrides, into=into)
        assert run.status == 0, run.err
        optim = steadytrain.load(run.dir).config.optim
        return optim.lr, optim.lr_factors

    write_ctc(tmp_path / "hf", "wav2vec2")
    russian = f"data.train={renamed(tones, tmp_path, mi='ми')}"
    assert rates(into="same") == (3e-5, {})
    assert rates("model.lora_rank=2", into="lora") == (3e-4, {})
    assert (
        rates(russian, into="new") == rates("model.head=new", into="head") == (2e-4, {"output": 10})
    )
    assert rates(russian, "optim.lr=1e-3", into="given") == (1e-3, {"output": 2})
    assert "not those of this config" not in train(russian, into="new").err
    resumed = train(russian, steps=2, into="new")
    assert "optim.lr was" not in resumed.err and "Learning rate x 10 for output" in resumed.err


def test_a_new_letter_starts_as_the_latin_one_that_sounds_like_it(train, tones, tmp_path):
    write_ctc(tmp_path / "hf", "wav2vec2")
    run = train(f"data.train={renamed(tones, tmp_path, mi='дरφ')}", "optim.lr=0")
    rows = dict(
        zip(
            steadytrain.load("run").recipe.tokenizer.labels,
            run.weights["output.weight"],
            strict=True,
        )
    )
    assert rows["Д"].equal(rows["D"]) and rows["र"].equal(rows["R"])


@pytest.mark.parametrize(
    ("spoken", "written"),
    [
        ({"mi": "iyi", "fa": "\u0131s\u0131", "re": "Is\u0131"}, {"DO", "İYİ", "ISI"}),
        ({"mi": "Maße", "fa": "Masse"}, {"DO", "RE", "MAßE", "MASSE"}),
        ({"mi": "«d'or»,", "fa": "घर|"}, {"DO", "RE", "D'OR", "घर"}),
    ],
)
def test_no_letters_merge_and_no_punctuation_is_learnt(train, tones, tmp_path, spoken, written):
    write_ctc(tmp_path / "hf", "wav2vec2")
    run = train(f"data.train={renamed(tones, tmp_path, **spoken)}", "data.valid_share=0.3")
    assert references(run) == written and run.summary["notes"]["valid/normalizer"] == "simple"
    assert set("".join(written)) | set(" FAMI") >= {
        label for label in steadytrain.load("run").recipe.tokenizer.labels if len(label) == 1
    } - set("RE")


def test_a_bar_in_the_text_survives_the_export(train, cli, tones, tmp_path, monkeypatch):
    write_ctc(tmp_path / "hf", "wav2vec2")
    train(f"data.train={renamed(tones, tmp_path, mi='घर|')}", "text.punctuation=keep")
    assert cli("export", "run", "--out", "out", "--format", "transformers").status == 0
    tokenizer = transformers.AutoProcessor.from_pretrained("out").tokenizer
    assert tokenizer.decode(tokenizer("घर| DO").input_ids) == "घर| DO"
    labels = [steadytrain.load(name).recipe.tokenizer.labels for name in ("run", "out")]
    assert labels[0] == labels[1]
    monkeypatch.setattr(
        type(tokenizer), "word_delimiter_token", property(lambda _: "|", lambda *_: None)
    )
    refused = cli("export", "run", "--out", "bad", "--format", "transformers")
    assert "its tokenizer decodes" in refused.err and not Path("bad").exists()


def publish(folder, tokens, **settings):
    write_ctc(folder, "wav2vec2")
    ids = tokens if isinstance(tokens, dict) else {token: n for n, token in enumerate(tokens)}
    (folder / "vocab.json").write_text(json.dumps(ids))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "added_tokens.json").unlink(missing_ok=True)


LETTERS = VOCABULARY[1:-2]


@pytest.mark.parametrize(
    ("tokens", "settings", "spelt"),
    [
        (["|", *LETTERS, "[UNK]", "[PAD]"], {}, "DO RE"),
        ([" ", *LETTERS, "<unk>", "<pad>"], {"word_delimiter_token": "|"}, "DO RE"),
        (["_", *LETTERS, "<unk>", "<pad>"], {"word_delimiter_token": {"content": "_"}}, "DO RE"),
        ({"pol": {token: n for n, token in enumerate(VOCABULARY)}}, {}, "DO RE"),
        (["|", *LETTERS, "RE", "<pad>"], {}, ["D", "O", " ", "RE"]),
        (["▁", *LETTERS, "▁DO", "<pad>"], {}, [" DO", " ", "R", "E"]),
    ],
)
def test_vocabularies_load_as_they_are_published(cli, tmp_path, tokens, settings, spelt):
    publish(tmp_path / "hf", tokens, **settings)
    tokenizer = steadytrain.load("hf").recipe.tokenizer
    assert [tokenizer.labels[n] for n in tokenizer.encode("DO RE")[0]] == list(spelt)


@pytest.mark.parametrize(
    ("tokens", "settings", "cause"),
    [
        (VOCABULARY, {"tokenizer_class": "Wav2Vec2PhonemeCTCTokenizer"}, "writes phonemes"),
        ([*VOCABULARY, "Z"], {}, "has a head of 11 rows, and none for 'Z'"),
        (["##DO", *VOCABULARY[1:]], {}, "has WordPiece tokens"),
        ({"D": 0, "O": 0}, {}, "gives two tokens the same id"),
        ({"pol": {"D": 0}, "eng": {"D": 0}}, {}, "needs model.language"),
    ],
)
def test_a_head_that_cannot_be_read_is_not_replaced_in_silence(
    train, tmp_path, tokens, settings, cause
):
    publish(tmp_path / "hf", tokens, **settings)
    refused = train()
    assert refused.status == 2 and cause in refused.err and "model.head=new" in refused.err


def test_unused_tensors_are_named_and_scales_are_refused(train, tmp_path):
    write_ctc(tmp_path / "hf", "wav2vec2")
    tensors = {name: t.clone() for name, t in load_file("hf/model.safetensors").items()}
    save_file(tensors | {"project_q.weight": torch.ones(1)}, "hf/model.safetensors")
    assert "1 tensors that are not used: project_q.weight" in train().err
    scale = "wav2vec2.encoder.layers.0.attention.q_proj.weight_scale"
    save_file(tensors | {scale: torch.ones(1)}, "hf/model.safetensors")
    refused = train(into="scaled")
    assert refused.status == 2 and "scales of quantised weights" in refused.err
