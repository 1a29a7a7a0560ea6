"""model=wav2vec2, on tiny checkpoints that the tests make."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence

import steadytrain
from helpers import Result, assert_same, on_cpu_and_gpu, read_rows, tone_words
from steadytrain_recipes.asr_ctc.hub import FAMILIES

VOCABULARY = [*"|DOREMIFA", "<unk>", "<pad>"]  # the blank last, as fine-tuning guides have it


def write_checkpoint(folder, family="wav2vec2", **settings):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(VOCABULARY),
        pad_token_id=len(VOCABULARY) - 1,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        conv_dim=[16] * 3,
        conv_kernel=[20, 8, 8],
        conv_stride=[10, 8, 4],
        num_conv_pos_embeddings=3,
        num_conv_pos_embedding_groups=2,
        initializer_range=0.1,
        **settings,
    )
    model = transformers.AutoModelForCTC.from_config(config).eval()
    model.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({t: n for n, t in enumerate(VOCABULARY)}))
    change_tensors(folder, lambda t: [t.pop(n) for n in list(t) if "masked_spec_embed" in n])
    return model


def change_tensors(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def train(cli, tones, tmp_path):
    def launch(*overrides, steps=3, into="run"):
        if not (tmp_path / "hf").exists():
            write_checkpoint(tmp_path / "hf")
        settings = ["recipe=asr_ctc", "model=wav2vec2", "model.pretrained=hf", "trainer.device=cpu"]
        settings += [f"data.train={tones}", "data.batch_seconds=5", f"trainer.max_steps={steps}"]
        done = cli("train", *settings, f"run.dir={into}", *overrides)
        return Result(done.status, done.out, done.err, tmp_path / into)

    return launch


@pytest.mark.parametrize("key", ["augment.frequency_warp", "augment.distortion"])
def test_the_conformers_own_augmentation_is_refused(train, key):
    run = train(f"{key}=0.1")
    assert run.status == 2 and f"only the Conformer takes {key}" in run.err


STABLE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}


@pytest.mark.parametrize(
    ("family", "settings"), [*((f, {}) for f in FAMILIES), ("wav2vec2", STABLE)]
)
def test_outputs_equal_those_of_transformers_alone_and_padded(train, tmp_path, family, settings):
    original = write_checkpoint(tmp_path / "hf", family, **settings)
    run = train("optim.lr=0", steps=1)
    tokenizer = transformers.Wav2Vec2CTCTokenizer(tmp_path / "hf/vocab.json")
    shutil.rmtree(tmp_path / "hf")
    model = steadytrain.load(run.dir, "trainer.device=cpu")
    clips = [torch.tensor(tone_words(text)).float() for text in ("do re mi fa", "mi")]
    padded, frames = model(pad_sequence(clips, True), torch.tensor([len(c) for c in clips]))

    for row, clip in enumerate(clips):
        values = transformers.Wav2Vec2FeatureExtractor()(
            clip, sampling_rate=16_000, return_tensors="pt"
        )
        expected = original(**values).logits[0].detach()
        assert frames[row] == len(expected)
        if row == 0 or family != "data2vec-audio":  # its stack of convolutions reads the padding
            torch.testing.assert_close(
                padded[row, : frames[row]], expected.roll(1, -1), atol=1e-4, rtol=0
            )
        said = tokenizer.decode(expected.argmax(-1), clean_up_tokenization_spaces=False)
        assert model.transcribe(clip, 16_000).split() == said.split() != []
    assert isinstance(model.transcribe(clips[0][:50], 16_000), str)


@pytest.mark.parametrize("family", ["wav2vec2", "data2vec-audio"])
def test_a_gpus_padding_changes_no_output(train, tmp_path, family):
    write_checkpoint(tmp_path / "hf", family)
    trained = steadytrain.load(train("optim.lr=0", steps=1).dir)
    plain, padded = on_cpu_and_gpu(trained.recipe, range(3), training=False)
    assert (padded["audio"].shape > plain["audio"].shape) == (family == "wav2vec2")
    (exact, frames), (found, _) = (trained(b["audio"], b["samples"]) for b in (plain, padded))
    for row, count in enumerate(frames):
        torch.testing.assert_close(found[row, :count], exact[row, :count], atol=1e-5, rtol=0)


def test_fine_tuning_learns_and_lists_what_it_loaded(train, tmp_path):
    run = train("optim.lr=5e-3", "trainer.log_every=10", steps=80)
    assert run.metrics[-1]["train/loss"] < 0.5 * run.metrics[0]["train/loss"]
    assert run.summary["skipped_steps"] == 0
    assert "Skipped, and new: masked_spec_embed (absent)" in run.err
    assert "stability.fp32_residual reaches 2 residual blocks (encoder.layers.*)" in run.err
    assert "stability.fp32_modulation reaches nothing" in run.err
    assert read_rows(run.dir / "results/valid.jsonl")[0]["reference"].isupper()
    before, name = load_file(tmp_path / "hf/model.safetensors"), "feature_extractor.conv_layers.1"
    assert_same(run.weights[f"{name}.conv.weight"], before[f"wav2vec2.{name}.conv.weight"])
    thawed = train("model.freeze_feature_extractor=false", into="thawed").weights
    assert not thawed[f"{name}.conv.weight"].equal(before[f"wav2vec2.{name}.conv.weight"])


@pytest.mark.parametrize(
    ("setting", "classes"), [("model.head=new", 5), ("tokenizer.kind=char", 10)]
)
def test_a_new_head(train, setting, classes):
    run = train(setting)
    assert len(run.weights["output.bias"]) == classes
    assert "Not used: lm_head.weight, lm_head.bias" in run.err


def test_lora_trains_only_adapters_and_the_head_and_resumes_exactly(train, tmp_path):
    settings = ["model.lora_rank=2", "optim.lr=1e-2", "checkpoint.every_steps=2"]
    whole = train(*settings, steps=4)
    before = load_file(tmp_path / "hf/model.safetensors")
    for name, tensor in whole.weights.items():
        if "lora_B" in name:
            assert tensor.any()
        elif name.startswith(("encoder.layers", "feature")) and "lora_A" not in name:
            assert_same(tensor, before[f"wav2vec2.{name.replace('.base_layer', '')}"])
    expected = {name: tensor.clone() for name, tensor in whole.weights.items()}
    shutil.rmtree(whole.dir / "checkpoints/step-00000004")
    (whole.dir / "summary.json").unlink()
    assert_same(train(*settings, steps=4).weights, expected)
    assert "adapters of" in train("run.init_from=run", "model.lora_rank=null", into="full").err


def test_the_doctor_heals_an_overflow_with_fp32_modules(train, tmp_path):
    write_checkpoint(tmp_path / "hf")
    name = "wav2vec2.encoder.layers.1.feed_forward.output_dense.weight"
    change_tensors(tmp_path / "hf", lambda tensors: tensors[name].mul_(3e5))
    sick = train("trainer.precision=fp16", "stability.inf_check=warn", into="sick")
    assert sick.summary["skipped_steps"] == 3
    report = json.loads(next(sick.dir.glob("incidents/*/report.json")).read_text())
    assert report["origin"]["module"] == "encoder.layers.1.feed_forward.output_dense"
    assert report["verified"] and report["cure"][-1].startswith("stability.fp32_modules=")
    guards = ["stability.grad_clamp=5", "trainer.activation_checkpointing=true"]
    healed = train("trainer.precision=fp16", "stability.heal=true", *guards)
    assert healed.summary["skipped_steps"] == 0 and healed.summary["healed"]


def test_it_exports_to_onnx_with_lora_in_fp16_and_a_module_in_fp32(train, cli):
    """The command compares the graph's outputs with the model's."""
    settings = ["--precision", "fp16", "stability.fp32_modules=*layers.1.feed_forward"]
    run = train("model.lora_rank=2")
    done = cli("export", run.dir, "--out", "out", "--format", "onnx", *settings)
    assert done.status == 0, done.err
    assert steadytrain.load("out").words(tone_words("do mi re"), 16_000)


def test_bad_checkpoints_get_one_message(train, tmp_path):
    model = write_checkpoint(tmp_path / "hf")

    def refusal(*overrides):
        run = train(*overrides)
        assert run.status == 2 and not run.dir.exists()
        return run.err

    assert "There is no folder ./gone" in refusal("model.pretrained=./gone")
    assert "Set features.sample_rate=16000" in refusal("features.sample_rate=8000")
    assert "model.lora_modules" in refusal("model.lora_rank=2", "model.lora_modules=[q_proj,v]")
    (tmp_path / "hf/vocab.json").unlink()
    assert "Set model.head=new" in refusal("model.head=own")
    (tmp_path / "hf/model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "hf/pytorch_model.bin")
    assert "pickled ones are never read" in refusal()
    (tmp_path / "hf/config.json").write_text('{"model_type": "whisper"}')
    assert "of type whisper" in refusal()
