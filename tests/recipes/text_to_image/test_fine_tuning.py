"""Training, storing and using a fine-tune."""

import json
import shutil
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, AutoencoderKLQwenImage, FluxPipeline, FluxTransformer2DModel
from PIL import Image
from safetensors.torch import load_file, save_file

import pipelines
import steadytrain
from helpers import CPU, assert_same, fine_tune, hook, write_files, write_image
from steadytrain.config.compose import compose
from steadytrain.diffusion import Autoencoder
from steadytrain.recipe import load_recipe
from steadytrain.stability.precision import inference
from steadytrain.store.weights import Weights
from steadytrain.testing import check_recipe
from steadytrain_recipes.text_to_image.noise_levels import scheduler_shift

ONE_BLOCK = "model.lora_modules=[transformer_blocks.0.attn.to_v]"


@pytest.fixture
def train(cli, pipeline, captioned, tmp_path):
    def run(*overrides, into="run", base="flux"):
        result = cli("train", *fine_tune(pipeline(base), captioned), f"run.dir={into}", *overrides)
        result.dir = tmp_path / into
        return result

    return run


@pytest.fixture
def own_base(pipeline, tmp_path):
    return shutil.copytree(pipeline("flux"), tmp_path / "base")


@pytest.fixture
def own_images(captioned, tmp_path):
    shutil.copytree(captioned, tmp_path / "images")
    return ["data.train=images", "data.valid=images"]


def edit_one_weight(folder):
    (file,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[max(tensors)].view(-1)[-1] += 0.5
    save_file(tensors, file, {"format": "pt"})


def recipe_of(pipeline, captioned, *overrides):
    return load_recipe(compose([*fine_tune(pipeline, captioned), *overrides]))


@pytest.mark.parametrize(("name", "rank"), [("qwen_image", "null"), ("z_image", 4)])
def test_the_recipe_keeps_the_contract(pipeline, captioned, name, rank):
    check_recipe(*fine_tune(pipeline(name), captioned), f"model.lora_rank={rank}", overfit_to=0.7)


def test_only_what_trains_is_stored_and_resuming_is_exact(train, cli):
    settings = [
        "trainer.max_steps=4",
        "ema.decay=0.9",
        "data.flip=true",
        "data.caption_dropout=0.5",
    ]
    settings += ["trainer.activation_checkpointing=true", "model.base_dtype=fp8", ONE_BLOCK]
    whole = train(*settings, into="whole")
    assert "frozen in bfloat16 and float8_e4m3fn" in whole.err
    assert train(*settings, *hook("Signal", step=2, name="SIGTERM")).summary["step"] == 2
    assert cli("cache", "--clear").status == 0
    resumed = train(*settings)
    assert_same(resumed.state, whole.state), assert_same(resumed.weights, whole.weights)
    assert len(whole.weights) == 2
    assert all("lora_" in name or name.startswith("guard/") for name in whole.state)
    state = json.loads((whole.dir / "checkpoints/last/state.json").read_text())
    header = Weights.load_header(whole.dir / "model.safetensors").header()
    assert state["format_version"] == header["format_version"] == 2
    assert state["base"] == header["base"] and state["base"]["name"].endswith("flux")


def test_a_base_may_move_but_not_change(train, cli, own_base):
    assert train("model.pretrained=base", ONE_BLOCK).status == 0
    own_base.rename("moved")
    assert "model.pretrained=DIR" in cli("eval", "run").err
    assert cli("export", "run", "--out", "lora", "--format", "diffusers").status == 0
    assert cli("sample", "run", "--out", "s", "--pretrained", "moved").status == 0
    shutil.copytree("moved", "base")
    edit_one_weight(own_base / "transformer")
    for refused in [
        train("model.pretrained=base", ONE_BLOCK, "trainer.max_steps=3"),
        train("model.pretrained=base", ONE_BLOCK, "run.init_from=run", into="next"),
        cli("sample", "run", "--out", "s"),
    ]:
        assert refused.status == 2 and "it has changed since" in refused.err
    shutil.copytree("moved", "base", dirs_exist_ok=True)
    edit_one_weight(own_base / "text_encoder_2")
    assert "The text encoder of" in cli("eval", "run").err


def test_what_a_hook_changes_of_the_base_is_stored(train, cli):
    run = train(ONE_BLOCK, *hook("Rescale", module="proj_out", factor=2))
    assert {name for name in run.weights if "lora" not in name} == {
        "proj_out.weight",
        "proj_out.bias",
    }
    assert_same(
        steadytrain.load(run.dir).model.proj_out.weight.data, run.weights["proj_out.weight"]
    )
    assert (
        "also changed proj_out" in cli("export", "run", "--out", "o", "--format", "diffusers").err
    )


def test_a_planted_overflow_in_anima_needs_the_flags(train, cli):
    def anima(*overrides, into):
        settings = [
            "trainer.precision=fp16",
            "model.lora_modules=[to_v]",
            "schedule.final=1",
            *overrides,
        ]
        return train(*settings, into=into, base="overflowing_anima")

    default = anima(into="default")
    assert (default.status, default.summary["skipped_steps"]) == (0, 0)
    assert "frozen in float16" in default.err and default.summary["outcome"] == "learned"
    dead = anima("stability=none", into="none")
    assert dead.status == 3 and dead.summary["skipped_steps"] == 2
    incident = min(dead.dir.glob("incidents/step-*"))
    assert all("lora_" in name for name in load_file(incident / "model.safetensors"))
    report = json.loads(cli("diagnose", "none", "--json").out)
    assert (report["cause"], report["cure"]) == ("fp16_overflow", ["stability.fp32_residual=true"])
    healed = anima("stability=none", "stability.heal=true", into="healed")
    assert healed.summary["healed"] == [{"step": 1, "cure": report["cure"]}]
    assert healed.summary["skipped_steps"] == 0


@pytest.mark.parametrize("name", ["flux", "qwen_image"])
def test_fp32_modulation_keeps_the_timestep_from_being_rounded(pipeline, captioned, name):
    recipe, seen = recipe_of(pipeline(name), captioned), []
    (dataset := recipe.dataset("train")).prepare(CPU)
    model, batch = recipe.build_model(), dataset.batch([0], [np.random.default_rng(0)], True)
    model.time_text_embed.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    for is_on in (False, True):
        steadytrain.Guards(model, steadytrain.Stability(fp32_modulation=is_on))
        with inference(CPU, "bf16"):
            recipe.losses(model, batch)
    assert seen == [torch.bfloat16, torch.float32]


def test_a_full_fine_tune_exports_a_transformer_and_starts_no_lora(train, cli):
    run = train("model.lora_rank=null")
    assert cli("export", "run", "--out", "out", "--format", "diffusers").status == 0
    exported = FluxTransformer2DModel.from_pretrained("out", subfolder="transformer")
    assert_same(dict(exported.state_dict()), run.weights)
    assert "for LoRA runs" in cli("export", "run", "--out", "c", "--format", "comfyui").err
    assert (
        "Did you mean 'diffusers'" in cli("export", "run", "--out", "c", "--format", "diffuser").err
    )
    assert "use the export as the base" in train("run.init_from=run", into="lora").err


def test_prompts_are_drawn_for_the_report_and_by_sample(train, cli, tmp_path):
    prompts = "sampling.prompts=['a <b>red</b>, wide square',blue]"
    run = train(ONE_BLOCK, "sampling.previews=true", prompts, "data.valid=null")
    assert "Nothing is held out" in run.err and "Samples: 6 train, 32 valid" in run.err
    assert (
        "<li>a &lt;b&gt;red&lt;/b&gt;, wide square</li><li>blue"
        in (run.dir / "report.html").read_text()
    )
    drawn = cli(
        "sample", "run", "--prompt", "../a, ${b}", "--prompt=blue", "--per-prompt=2", "--out=s"
    )
    assert drawn.status == 0
    names = {file.name for file in (tmp_path / "s").iterdir()}
    assert names == {"a-b.png", "a-b-2.png", "blue.png", "blue-2.png"}
    repeated = (
        train(ONE_BLOCK, "data.valid=null", into="plain"),
        train(ONE_BLOCK, "data.valid=null", into="plain"),
    )
    assert repeated[1].status == 0 and repeated[1].out == repeated[0].out
    assert len({Image.open(f"s/{name}").tobytes() for name in names}) == 4
    assert "multiple of 4" in cli("sample", "run", "--width=18", "--out=s").err
    assert "sample RUN --prompt" in cli("sample", "run", "--class=a", "--out=s").err


def test_inputs_are_encoded_once_and_again_only_where_they_change(
    cli, pipeline, own_images, monkeypatch
):
    calls = []

    def counted(kind, method):
        original = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda *a, **k: calls.append(method) or original(*a, **k))

    def computed(*overrides):
        calls.clear()
        recipe_of(pipeline("flux"), "images", *overrides).dataset("train").prepare(CPU)
        return calls.count("encode"), calls.count("encode_prompt")

    counted(AutoencoderKL, "encode"), counted(FluxPipeline, "encode_prompt")
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    assert [computed(), computed(), computed("data.flip=true")] == [(6, 5), (0, 0), (6, 0)]
    write_image("images/0.png", seed=9), write_files({"images/1.txt": "blue"})
    assert [computed(), computed("text_encoder.max_tokens=8")] == [(1, 1), (0, 6)]
    with pytest.raises(steadytrain.InputError, match=r"over data\.disk_cache_gb"):
        computed("data.disk_cache_gb=1e-6", "data.resolution=8")


@pytest.mark.parametrize("part", ["VAE", "text encoder"])
def test_a_result_that_is_not_finite_names_its_file(train, own_images, monkeypatch, part):
    encode, encode_prompt = AutoencoderKL.encode, FluxPipeline.encode_prompt
    if part == "VAE":
        Image.new("RGB", (16, 16), "white").save("images/3.png")
        monkeypatch.setattr(AutoencoderKL, "encode", lambda v, x: encode(v, x / (1 - x.mean())))
    else:
        write_files({"images/3.txt": "dark"})

        def spoilt(pipeline, prompt, **options):
            return [
                part / (prompt != "dark") for part in encode_prompt(pipeline, prompt, **options)
            ]

        monkeypatch.setattr(FluxPipeline, "encode_prompt", spoilt)
    refused = train(*own_images)
    assert (
        refused.status == 2
        and f"{part.lower()} gives NaN" in refused.err
        and "3.png" in refused.err
    )
    skipped = train(*own_images, ONE_BLOCK, "data.skip_bad_samples=true", "data.caption_dropout=0")
    assert skipped.summary["unreadable_samples"] == 1 and "3.png" in skipped.err


@pytest.mark.parametrize(("settings", "shift"), [([], 2), (["diffusion.shift=1"], 1)])
def test_noise_levels_are_shifted_and_captions_dropped_only_in_training(
    pipeline, captioned, settings, shift
):
    recipe = recipe_of(pipeline("z_image"), captioned, "data.caption_dropout=0.3", *settings)
    (dataset := recipe.dataset("train")).prepare(CPU)
    for training, share in [(True, 0.3), (False, 0)]:
        batch = dataset.batch([0] * 500, list(map(np.random.default_rng, range(500))), training)
        assert batch["sigmas"].median() == pytest.approx(shift / (1 + shift), abs=0.04)
        dropped = batch["lengths"] == len(recipe.encoders.text("")["text"])
        assert dropped.float().mean() == pytest.approx(share, abs=0.06)


def test_a_dynamic_shift_is_the_schedulers(pipeline, captioned):
    from diffusers.pipelines.flux.pipeline_flux import calculate_shift

    scheduler = recipe_of(pipeline("flux"), captioned).files.load("scheduler")
    scheduler.set_timesteps(sigmas=[0.5], mu=calculate_shift(4000))
    shift = scheduler_shift(scheduler.config, 4000)
    assert scheduler.sigmas[0] == pytest.approx(shift / (1 + shift))


def test_check_shows_buckets_crops_and_captions(cli, pipeline, own_images):
    write_image("images/2_red/long.png", (160, 40)), write_image("images/bare.png", (8, 8))
    write_files({"images/0.txt": "a " * 60})
    arguments = ["check", *fine_tune(pipeline("flux"), "images"), "data.valid=null"]
    found = json.loads(cli(*arguments, "--json").out)["train"]
    assert found["buckets"] == {"16 x 16": 5, "20 x 12": 3}
    assert {p["kind"]: p["file"].rpartition("/")[2] for p in found["problems"]} == {
        "missing_caption": "bare.png",
        "enlarged": "bare.png",
        "long_caption": "0.png",
        "cropped": "long.png",
    }
    shown = cli(*arguments).out
    assert "20 x 12" in shown and "loses 58% at the sides" in shown and "has 61 tokens" in shown


def test_an_image_is_held_out_with_all_its_repeats(pipeline, cli):
    from steadytrain.batching.splits import load_splits

    for number in range(8):
        write_image(f"kohya/{'5_red' if number % 2 else '1_blue'}/{number}.png", seed=number)
    recipe = recipe_of(pipeline("flux"), "kohya", "data.valid=null", "data.valid_share=0.5")
    splits = load_splits(recipe, ["train", "valid"]).values()
    train, valid = ({s.dataset.sample_file(n) for n in s.indices} for s in splits)
    assert sum(len(split.indices) for split in splits) == 24
    assert len(train) == len(valid) == 4 and not train & valid


def test_an_unknown_family_is_refused_by_name_until_the_user_adds_it(train, own_base):
    index = own_base / "model_index.json"
    index.write_text(index.read_text().replace('"FluxPipeline"', '"FluxKontextPipeline"'))
    refused = train("model.pretrained=base")
    assert refused.status == 2 and "is a FluxKontextPipeline" in refused.err
    source = """
        from steadytrain_recipes.text_to_image.families import Flux

        class Mine(Flux):
            lora_modules = ["proj_mlp"]
    """
    write_files({"mine.py": source})
    run = train("model.pretrained=base", "model.family._target_=mine.Mine")
    assert run.status == 0 and all("proj_mlp" in name for name in run.weights)
    assert type(steadytrain.load("run").recipe.files.family).__name__ == "Mine"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.pretrained=null", "Set model.pretrained"),
        ("model.pretrained=./nowhere", "There is no folder"),
        ("model.pretrained=base/vae", "has no model_index.json"),
        ("model.pretrained=base/vae/config.json", "is one file"),
        ("model.lora_modules=to_qq", "Did you mean 'to_q'"),
        ("data.resolution=3", "4 or more"),
    ],
)
def test_bad_settings_name_the_fix(train, own_base, override, message):
    refused = train(override)
    assert refused.status == 2 and message in refused.err


def test_the_base_never_exists_in_fp32_and_fp8_spares_what_it_cannot_hold(
    own_base, captioned, monkeypatch, caplog
):
    model = FluxTransformer2DModel.from_pretrained(own_base / "transformer")
    model.transformer_blocks[1].ff.net[2].weight.data[0, 0] = 500
    model.save_pretrained(own_base / "large"), shutil.rmtree(own_base / "transformer")
    (own_base / "large").rename(own_base / "transformer")
    load, loaded = FluxTransformer2DModel.from_pretrained, set()

    def noted(*arguments, **options):
        result = load(*arguments, **options)
        loaded.update(parameter.dtype for parameter in result[0].parameters())
        return result

    monkeypatch.setattr(FluxTransformer2DModel, "from_pretrained", noted)
    built = recipe_of(own_base, captioned, "model.base_dtype=fp8").build_model()
    dtypes = [block.ff.net[2].base_layer.weight.dtype for block in built.transformer_blocks]
    assert loaded == {torch.bfloat16} and "transformer_blocks.1.ff.net.2" in caplog.text
    assert dtypes == [torch.float8_e4m3fn, torch.bfloat16, torch.float8_e4m3fn]


def test_by_hub_name_only_the_components_in_use_are_fetched(train, cli, pipeline, monkeypatch):
    def download(name, allow_patterns, **options):
        assert name == "someone/flux"
        files = (file.relative_to(pipeline("flux")) for file in pipeline("flux").glob("**/*.*"))
        for file in files:
            if any(fnmatch(str(file), pattern) for pattern in allow_patterns):
                Path("hub", file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(pipeline("flux") / file, "hub" / file)
        return "hub"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    write_image("images/1_red/a.png")
    assert cli("check", *fine_tune("someone/flux", "images")).status == 0
    assert {file.parent.name for file in Path("hub").glob("*/*.safetensors")} == {"vae"}
    assert train("model.pretrained=someone/flux", ONE_BLOCK).status == 0
    assert cli("export", "run", "--out", "out").status == 0
    exported = Weights.load(Path("out/model.safetensors"))
    assert exported.base.name == "someone/flux" and len(exported.tensors) == 2
    assert steadytrain.load("out").generate("red") == steadytrain.load("run").generate("red")


@pytest.mark.parametrize(
    ("name", "tokens", "shift"),
    [
        ("anima", 4096, 1),
        ("z_image", 4096, 2),
        ("qwen_image", 4096, 2.2),
        ("flux2", 4096, 3.16),
        ("flux2_klein", 256, 1.65),
    ],
)
def test_each_family_trains_with_its_trainers_shift(
    pipeline, captioned, caplog, name, tokens, shift
):
    caplog.set_level("INFO")
    (recipe := recipe_of(pipeline(name), captioned)).dataset("train")
    assert scheduler_shift(recipe.assets["shift"], tokens) == pytest.approx(shift, abs=0.01)
    assert "Noise levels: logit_normal with a shift of" in caplog.text


@pytest.mark.parametrize("part", ["transformer", "vae", "text_encoder_2"])
def test_weights_with_scales_that_would_be_ignored_are_refused(train, own_base, part):
    (file,) = (own_base / part).glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name = max(n for n, tensor in tensors.items() if tensor.ndim > 1 and "shared" not in n)
    scale = tensors[name].abs().max() / 448
    tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    save_file(tensors, file, {"format": "pt"})
    refused = train("model.pretrained=base")
    assert refused.status == 2 and f"{name}_scale. They are the scales" in refused.err


def test_each_of_an_images_captions_is_drawn(pipeline, tmp_path):
    write_image(tmp_path / "d/a.png"), write_files({tmp_path / "d/a.txt": "red\na blue square"})
    settings = ["data.caption_lines=alternatives", "data.caption_dropout=0"]
    (dataset := recipe_of(pipeline("z_image"), tmp_path / "d", *settings).dataset("train")).prepare(
        CPU
    )
    batch = dataset.batch([0] * 20, list(map(np.random.default_rng, range(20))), True)
    assert len(batch["lengths"].unique()) == 2


def test_an_export_replaces_only_one_of_the_same_run(train, cli):
    def export(source, *options):
        return cli("export", source, "--out", "lora", "--format", "comfyui", *options)

    train(ONE_BLOCK, "checkpoint.every_steps=1"), train(ONE_BLOCK, "seed=1", into="other")
    assert export("run").status == export("run", "--precision=fp16").status == 0
    before = Path("lora/comfyui_lora.safetensors").read_bytes()
    for source in ("other", "run/checkpoints/step-00000001"):
        assert "holds another model" in export(source).err
    assert Path("lora/comfyui_lora.safetensors").read_bytes() == before
    train(ONE_BLOCK, "trainer.max_steps=3")
    assert export("run").status == export("other", "--force").status == 0


def test_an_export_that_diffusers_reads_differently_is_not_written(train, cli, monkeypatch):
    train(ONE_BLOCK)
    read = FluxPipeline.lora_state_dict
    monkeypatch.setattr(
        FluxPipeline, "lora_state_dict", lambda f: {k: 2 * v for k, v in read(f).items()}
    )
    refused = cli("export", "run", "--out", "lora", "--format", "diffusers")
    assert "When diffusers reads the export" in refused.err and not Path("lora").exists()


@pytest.mark.parametrize(
    ("settings", "kept"), [([], [1, 2, 3]), (["checkpoint.keep_previewed=false"], [3])]
)
def test_each_preview_keeps_its_adapter_and_none_is_called_best(train, settings, kept):
    often = ["trainer.max_steps=3", "trainer.validate_every=1", "checkpoint.keep=1", *settings]
    run = train(
        ONE_BLOCK, "sampling.previews=true", "sampling.prompts=[a]", "data.valid=null", *often
    )
    names = {path.name for path in (run.dir / "checkpoints").iterdir()}
    assert names == {"last", *(f"step-{step:08d}" for step in kept)}
    assert run.summary["best_step"] is None and run.summary["notes"]["valid/data"] == "trained on"


def test_only_held_out_images_make_a_step_the_best(train):
    assert train(ONE_BLOCK, "data.valid=null", "data.valid_share=0.3").summary["best_step"] == 2


@pytest.mark.parametrize(
    ("kind", "method", "advice"),
    [
        (AutoencoderKL, "decode", "Lower sampling.width"),
        (FluxTransformer2DModel, "forward", "Lower data.resolution"),
    ],
)
def test_memory_runs_out_before_the_first_step_with_this_recipes_remedies(
    train, monkeypatch, kind, method, advice
):
    def fail(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(kind, method, fail)
    failed = train(ONE_BLOCK, "sampling.previews=true", "data.batch_size=1")
    assert failed.summary["step"] == 0 and advice in failed.err and "Shorten" not in failed.err


def test_a_large_image_is_decoded_in_tiles(tmp_path, monkeypatch):
    pipelines.qwen_vae(4).save_pretrained(tmp_path)
    vae, sides = Autoencoder(str(tmp_path), "key"), []
    latents = torch.randn(1, 4, 8, 400)
    with torch.no_grad():
        whole = AutoencoderKLQwenImage.from_pretrained(tmp_path).decode(latents.unsqueeze(2))[0]
    vae.module.decoder.register_forward_hook(lambda *call: sides.append(call[2].shape[-1]))
    with vae.for_pipeline(CPU) as module:
        tiled = module.decode(latents.unsqueeze(2))[0]
    assert max(sides) == 512 and tiled.shape == whole.shape and not vae.module.use_tiling
    assert (tiled.clamp(-1, 1) - whole).abs().mean() < 0.02
