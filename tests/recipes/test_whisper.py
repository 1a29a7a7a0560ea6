"""recipe=whisper, on a tiny random checkpoint."""

import json
import shutil
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from safetensors.torch import load_file, save_file

import steadytrain
from helpers import Result, assert_same, hook, read_rows, relative_error, tone_words, write_manifest
from steadytrain.batching.splits import load_splits
from steadytrain.config.compose import compose
from steadytrain.recipe import load_recipe
from steadytrain.testing import check_recipe
from steadytrain_recipes.whisper import Whisper, languages
from steadytrain_recipes.whisper.generation import Opening

CLIPS = [tone_words(text).astype(np.float32) for text in ("do re mi fa", "mi", "fa do")]


@pytest.fixture
def base(tiny_whisper):
    return tiny_whisper


@pytest.fixture
def settings(base, tones):
    model = ["recipe=whisper", f"model.pretrained={base}", "model.language=de", "optim.lr=3e-3"]
    return [*model, f"data.train={tones}", "trainer.device=cpu"]


@pytest.fixture
def train(cli, settings, tmp_path):
    def launch(*overrides, steps=2, into="run"):
        done = cli("train", *settings, f"trainer.max_steps={steps}", f"run.dir={into}", *overrides)
        return Result(done.status, done.out, done.err, tmp_path / into)

    return launch


def piped(folder, **options):
    recognise = transformers.pipeline("automatic-speech-recognition", str(folder), device="cpu")
    return [" ".join(recognise(clip, generate_kwargs=options)["text"].split()) for clip in CLIPS]


def heard(model):
    return [model.transcribe(clip, 16_000) for clip in CLIPS]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], {"task": "transcribe", "num_beams": 1}),
        (["model.language=chinese", "decoding.beam=3"], {"language": "zh", "num_beams": 3}),
        (
            ["model.language=de", "model.task=translate"],
            {"language": "de", "task": "translate", "num_beams": 1},
        ),
    ],
)
def test_a_checkpoints_transcripts_equal_those_of_transformers(base, ours, theirs):
    assert heard(steadytrain.load(base, *ours)) == piped(base, **theirs)


def test_an_older_checkpoints_forced_language_and_task_hold_for_a_manifest(cli, base, tones):
    shutil.copytree(base, "hf")
    settings = json.loads((base / "generation_config.json").read_text())
    forced = [settings["lang_to_id"]["<|zh|>"], settings["task_to_id"]["translate"]]
    settings["forced_decoder_ids"] = list(enumerate(forced, 1))
    Path("hf/generation_config.json").write_text(json.dumps(settings))
    for number, clip in enumerate(CLIPS):
        soundfile.write(f"{number}.wav", clip, 16_000, "FLOAT")
    Path("files.txt").write_text("0.wav\n1.wav\n2.wav\n")
    rows = map(json.loads, cli("transcribe", "hf", "files.txt", "--json").out.splitlines())
    assert [row["text"] for row in rows] == piped("hf", num_beams=1)


def test_the_loss_is_that_of_transformers_on_the_text(base, tones):
    ours = steadytrain.load(base, "model.language=de", f"data.test={tones}")
    dataset, processor = (
        ours.recipe.dataset("test"),
        transformers.AutoProcessor.from_pretrained(base),
    )
    original = transformers.WhisperForConditionalGeneration.from_pretrained(base)
    batch = dataset.batch(range(5), [None] * 5, False)
    prompt = "<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"
    for row, found in enumerate(ours.recipe.losses(ours.model, batch).values):
        utterance = dataset.utterances[row]
        ids = processor.tokenizer.encode(
            f"{prompt} {utterance.text}<|endoftext|>", add_special_tokens=False
        )
        features = processor(
            dataset.waveform(utterance.clip).numpy(), sampling_rate=16_000, return_tensors="pt"
        )
        labels = torch.tensor([[-100] * 3 + ids[4:]])
        expected = original(
            **features, decoder_input_ids=torch.tensor([ids[:-1]]), labels=labels
        ).loss
        torch.testing.assert_close(found / batch.weights[row], expected)


def test_it_learns_and_its_export_agrees(train, cli, base, tmp_path):
    shutil.copytree(base, "hf")
    from_scratch = ["optim.lr_factors.encoder=1", "data.batch_size=8"]
    run = train("model.pretrained=hf", *from_scratch, "data.valid_share=0.2", steps=150)
    assert run.summary["outcome"] == "learned" and run.summary["metrics"]["valid/loss"] < 0.6
    shutil.rmtree("hf")
    assert cli("export", "run", "--out", "out", "--format", "transformers").status == 0
    ours = heard(steadytrain.load("run"))
    assert piped("out") == ours == heard(steadytrain.load("out")) and ours[1] == "mi"
    stored = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert (stored["language"], stored["task"]) == ("de", "transcribe")

    command = ["recipe=whisper", "run.init_from=run", f"data.train={run.dir}/../t.jsonl"]
    write_manifest(
        tmp_path / "t.jsonl",
        [
            {"audio": r["audio"]["path"], "text": "do"}
            for r in read_rows(run.dir / "results/valid.jsonl")
        ],
    )
    assert cli("train", *command, "optim.lr=0", "trainer.max_steps=1", "run.dir=next").status == 0
    assert heard(steadytrain.load("next")) == ours


def test_lora_stores_only_adapters_resumes_and_is_merged(train, cli, base, tmp_path):
    shutil.copytree(base, "hf")
    lora = ["model.pretrained=hf", "model.lora_rank=2", "optim.lr=3e-2", "model.task=translate"]
    whole = train(*lora, steps=3)
    assert whole.weights and all(".lora_" in name for name in whole.weights)
    train(*lora, *hook("Signal", step=1, name="SIGUSR1"), steps=3, into="broken")
    assert_same(train(*lora, steps=3, into="broken").weights, whole.weights)
    assert cli("export", "run", "--out", "out", "--format", "transformers").status == 0
    assert load_file("out/model.safetensors").keys() == load_file("hf/model.safetensors").keys()
    ours = heard(steadytrain.load("run"))
    assert piped("out") == ours
    inputs = {"input_features": torch.randn(1, 16, 200), "decoder_input_ids": torch.arange(5)[None]}
    adapted, merged, plain = (
        steadytrain.load(name).model(**inputs).logits for name in ("run", "out", "hf")
    )
    assert relative_error(merged, adapted) < 1e-4 < 0.1 < relative_error(plain, adapted)

    shutil.move("hf", "moved")
    assert heard(steadytrain.load("run", "model.pretrained=moved")) == ours
    refused = cli("export", "run", "model.pretrained=out", "--out", "x", "--format", "transformers")
    assert "has other weights" in refused.err


def test_the_default_learning_rate_follows_lora(cli):
    def lr(*overrides):
        return float(cli("train", "recipe=whisper", *overrides, "-c", "job", "-p", "optim.lr").out)

    assert [lr(), lr("model.lora_rank=4"), lr("model.lora_rank=4", "optim.lr=0")] == [3e-5, 1e-3, 0]


def test_it_keeps_the_contract(cli, settings):
    assert check_recipe(*settings, "augment.time_masks_per_second=2", overfit_to=0.5) is None


def test_the_language_is_detected_once_or_for_each_utterance(train):
    run = train("model.language=null")
    code = steadytrain.load(run.dir).recipe.language
    assert f"Detected the language {code}" in run.err
    assert "Detected" not in train("model.language=null", steps=3).err
    mixed = train("model.language=auto", into="mixed")
    assert (
        mixed.summary["skipped_steps"] == 0 and steadytrain.load(mixed.dir).recipe.language is None
    )
    assert "Did you mean 'german'" in train("model.language=germen", into="bad").err


def test_generation_has_its_own_interval_and_limit(train):
    limits = ["trainer.validate_every=2", "trainer.decode_every=4", "trainer.decode_samples=3"]
    run = train(*limits, "data.valid_share=0.2", "decoding.max_tokens=2", steps=7)
    assert [row["step"] for row in run.metrics if "valid/loss" in row] == [2, 4, 6, 7]
    assert [row["step"] for row in run.metrics if "valid/wer" in row] == [4, 7]
    assert run.summary["metrics"]["valid/decoded_samples"] == 3 and "monitor" not in run.err
    results = read_rows(run.dir / "results/valid.jsonl")
    assert len(results) == 3 and all(len(row["hypothesis"]) <= 3 for row in results)


def test_what_is_too_long_is_refused_by_name_or_skipped(train, cli, settings, tones, tmp_path):
    soundfile.write("long.wav", tone_words("do " * 9), 16_000)
    rows = read_rows(tones)
    long = {"id": "speech", "audio_filepath": "long.wav", "text": "do"}
    wordy = rows[0] | {"id": "essay", "text": "do " * 10}
    for row, message in [
        (long, "speech lasts 2.24 s"),
        (wordy, "essay has 20 tokens, and Whisper takes 19"),
    ]:
        data = f"data.train={write_manifest(tmp_path / 'm.jsonl', [*rows, row])}"
        refused = train(data)
        assert refused.status == 2 and "m.jsonl:41: " + message in refused.err
        assert message in cli("check", *settings, data).out
    assert "38 train, 2 valid" in train(data, "data.skip_bad_samples=true").err


def test_transcripts_are_only_text_and_may_hold_what_whisper_suppresses(train, tones, tmp_path):
    rows = [row | {"text": "(do) <|en|><|0.00|>"} for row in read_rows(tones)]
    recipe = steadytrain.load(
        train(f"data.train={write_manifest(tmp_path / 'm.jsonl', rows)}").dir
    ).recipe
    checkpoint = recipe.checkpoint
    tokens = checkpoint.encode(rows[0]["text"])
    assert checkpoint.decode(checkpoint.text_tokens(tokens)).strip() == rows[0]["text"]
    bracket = checkpoint.encode("(")[0]
    assert set(checkpoint.suppressed("suppress_tokens")) - set(
        recipe.assets["suppress_tokens"]
    ) == {bracket}


def test_the_doctor_heals_an_overflow(train, base):
    shutil.copytree(base, "hf")
    tensors = {name: tensor.clone() for name, tensor in load_file("hf/model.safetensors").items()}
    tensors["model.encoder.layers.1.fc2.weight"] *= 2e5
    save_file(tensors, "hf/model.safetensors", {"format": "pt"})
    planted = ["model.pretrained=hf", "trainer.precision=fp16"]
    sick = train(*planted, into="sick")
    report = json.loads(next(sick.dir.glob("incidents/*/report.json")).read_text())
    assert sick.summary["skipped_steps"] == 2
    assert report["origin"]["module"] == "model.encoder.layers.1.fc2" and report["verified"]
    flags = ["stability.heal=true", "stability.grad_clamp=5", "stability.inf_check=warn"]
    cured = train(*planted, *flags, "trainer.activation_checkpointing=true")
    assert cured.summary["skipped_steps"] == 0 and "valid/wer" in cured.summary["metrics"]


def test_it_trains_without_cudnn_attention_because_its_lengths_vary(train, monkeypatch):
    allowed, losses = [], Whisper.losses

    def noting(*arguments):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return losses(*arguments)

    monkeypatch.setattr(Whisper, "losses", noting)
    assert train().status == 0 and set(allowed) == {False}


def with_languages(tones, tmp_path, *languages):
    rows = read_rows(tones)
    rows = [row | {"language": languages[n % len(languages)]} for n, row in enumerate(rows)]
    return write_manifest(tmp_path / "m.jsonl", rows)


def training_rows(base, data, *overrides):
    """The recipe, its splits, and a batch of every training sample."""
    settings = ["recipe=whisper", f"model.pretrained={base}", f"data.train={data}", *overrides]
    recipe = load_recipe(compose(settings))
    splits = load_splits(recipe, ["train", "valid"])
    indices = splits["train"].indices.tolist()
    rngs = list(map(np.random.default_rng, indices))
    return recipe, splits, splits["train"].dataset.batch(indices, rngs, True)


def test_each_row_is_trained_and_decoded_in_its_own_language(base, cli, tones, tmp_path):
    manifest = with_languages(tones, tmp_path, "English", "deu", "zh-CN", "en_US")
    recipe, splits, batch = training_rows(base, manifest)
    codes = [["en", "de", "zh", "en"][index % 4] for index in splits["train"].indices]
    prefixes = recipe.losses(recipe.build_model(), batch).outputs["prefixes"]
    assert prefixes[:, 1].tolist() == list(map(recipe.checkpoint.mark, codes))
    assert recipe.language is None

    assert cli("eval", base, manifest, "--out", "scored").status == 0
    scored = {row["id"]: row["hypothesis"] for row in read_rows(tmp_path / "scored/test.jsonl")}
    done = cli("transcribe", base, manifest, "--json", "--language", "zh")
    rows = list(map(json.loads, done.out.splitlines()))
    german = steadytrain.load(base, "model.language=de")
    assert rows[1]["text"] == scored[rows[1]["id"]] == german.transcribe(rows[1]["path"])


def test_a_language_that_whisper_lacks_needs_a_related_one(train, tones, tmp_path):
    data = f"data.train={with_languages(tones, tmp_path, 'en', 'rm-sursilv')}"
    refused = train(data, "model.language=null")
    assert refused.status == 2 and "m.jsonl:2: Whisper has no token for" in refused.err
    assert "state their language (en) keep it" in train(data).err


def test_an_unlabelled_mix_of_languages_is_noticed(train, monkeypatch):
    scores = cycle(torch.eye(3)[[0, 0, 0, 2], None])
    monkeypatch.setattr(languages, "open_windows", lambda *_: Opening(None, next(scores), None))
    run = train("model.language=null")
    assert "several languages (en, de)" in run.err
    assert steadytrain.load(run.dir).recipe.language is None


@pytest.mark.parametrize("probability", [0, 1])
def test_training_windows_have_true_times_and_no_held_out_speech(base, tmp_path, probability):
    rows = []
    for n, letter in enumerate("abcdefghijklmnopqrst"):
        soundfile.write(f"{tmp_path}/{n}.wav", np.sin(np.arange(6400 + 32 * n)) / 2, 16_000)
        rows.append({"audio": f"{n}.wav", "text": letter, "language": ["en", "de"][n % 2]})
    overrides = ["data.valid_share=0.4", f"augment.join_probability={probability}"]
    recipe, splits, batch = training_rows(base, write_manifest(tmp_path / "m", rows), *overrides)
    checkpoint, joined = recipe.checkpoint, 0
    allowed = {rows[index]["text"]: rows[index]["language"] for index in splits["train"].indices}
    for row in range(len(batch)):
        tokens = [int(batch["opening"][row]), *batch["tokens"][row].tolist()]
        tokens = tokens[: tokens.index(checkpoint.end)]
        letters = checkpoint.decode(checkpoint.text_tokens(tokens)).replace(" ", "")
        assert len({allowed[letter] for letter in letters}) == 1
        times = [checkpoint.times.index(token) for token in tokens if token in checkpoint.times]
        assert times == sorted(times) and len(times) // 2 in (0, len(letters))
        loud = batch["features"][row].amax(0)[::2] > 0
        for start, end in zip(times[::2], times[1::2], strict=False):
            assert loud[start + 1 : end].all() and 20 <= end - start <= 22
        joined += len(times) > 2
    assert (joined > 2) == bool(probability) != ("long_seconds" in recipe.assets)


def test_a_prompt_is_text_and_works_as_in_transformers(base, cli):
    prompt = '"[a],${b}'
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    ids = torch.tensor([tokenizer.convert_tokens_to_ids("<|startofprev|>")])
    ids = torch.cat([ids, torch.tensor(steadytrain.load(base).recipe.checkpoint.encode(prompt))])
    soundfile.write("a.wav", CLIPS[0], 16_000, "FLOAT")
    command = ["transcribe", base, "a.wav", "--json", "--language=de", "--max-tokens=8"]
    plain, prompted = (json.loads(cli(*command, *more).out) for more in ([], ["--prompt", prompt]))
    features = transformers.AutoFeatureExtractor.from_pretrained(base)(
        CLIPS[0], return_tensors="pt"
    )
    tokens = transformers.WhisperForConditionalGeneration.from_pretrained(base).generate(
        **features, prompt_ids=ids, language="de", max_new_tokens=8, force_unique_generate_call=True
    )[0, len(ids) :]
    assert prompted["text"].split() == tokenizer.decode(tokens, skip_special_tokens=True).split()
    assert prompted != plain
    assert "Whisper takes 11. Shorten it" in cli(*command, "--prompt", "x" * 12).err


def test_an_export_that_transformers_reads_differently_is_not_written(train, cli, monkeypatch):
    train("model.lora_rank=2", "optim.lr=3e-2")
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda layer: None)
    refused = cli("export", "run", "--out", "out", "--format", "transformers")
    assert refused.status == 2 and "the logits are off" in refused.err and not Path("out").exists()
