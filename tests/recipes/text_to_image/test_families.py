"""Each family against its stock pipeline, on tiny random weights."""

import re

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import pipelines
import steadytrain
from helpers import CPU, fine_tune, relative_error
from steadytrain.cli import main
from steadytrain.config.compose import compose
from steadytrain.data import Batch, to_pixels
from steadytrain.recipe import load_recipe
from steadytrain.stability.applying import RunGuards
from steadytrain_recipes.text_to_image import pack, unpack

pytestmark = pytest.mark.parametrize("name", pipelines.PIPELINES)

PROMPT, TOKENS, SIZE = "a red square on blue", 48, {"width": 20, "height": 12}
UNGUIDED = {"flux2_klein": {"guidance_scale": 1}, "z_image": {"guidance_scale": 0}}
UNGUIDED |= {"flux": {"guidance_scale": 1}, "flux2": {"guidance_scale": 1}}
FLUX_BLOCKS = r"transformer\.(single_)?transformer_blocks\.\d+\."
ATTENTION = r"attn\.(to_[qkv]|add_[qkv]_proj|to_out\.0|to_add_out)"
FLUX2 = rf"{FLUX_BLOCKS}({ATTENTION}|ff(_context)?\.linear_(in|out)|attn\.to_(qkv_mlp_proj|out))"
# What `model_lora_keys_unet` in ComfyUI's comfy/lora.py accepts, with comfy/utils.py's tables.
COMFYUI_NAMES = {
    "anima": r"diffusion_model\.blocks\.\d+\."
    r"((self|cross)_attn\.([qkv]|output)_proj|mlp\.layer[12])",
    "flux": rf"{FLUX_BLOCKS}({ATTENTION}|ff(_context)?\.net\.(0\.proj|2)|proj_mlp|proj_out)",
    "flux2": FLUX2,
    "flux2_klein": FLUX2,
    "qwen_image": r"diffusion_model\.transformer_blocks\.\d+\."
    rf"({ATTENTION}|(img|txt)_mlp\.net\.(0\.proj|2))",
    "z_image": r"diffusion_model\.(layers|noise_refiner|context_refiner)\.\d+\."
    r"(attention\.(to_[qkv]|to_out\.0)|feed_forward\.w[123])",
}


@pytest.fixture
def run(name, made_once, pipeline, captioned):
    def train(folder):
        settings = [
            *fine_tune(pipeline(name), captioned),
            "model.lora_alpha=12",
            "schedule.final=1",
        ]
        assert main(["train", *settings, "stability=none", f"run.dir={folder}/run"]) == 0
        for kind in ("diffusers", "comfyui"):
            assert (
                main(["export", f"{folder}/run", f"--out={folder}/{kind}", f"--format={kind}"]) == 0
            )

    return made_once(f"lora-{name}", train)


def last_step(stock, name):
    """The latents, noise level and direction of the second of the pipeline's two steps."""
    steps, step = [], stock.scheduler.step

    def noted(output, timestep, sample, **options):
        steps.append((sample, timestep / 1000, output))
        return step(output, timestep, sample, **options)

    stock.scheduler.step = noted
    if name == "anima":
        stock.guider.disable()
    stock(
        prompt=PROMPT,
        num_inference_steps=2,
        max_sequence_length=TOKENS,
        **SIZE,
        **UNGUIDED.get(name, {}),
    )
    del stock.scheduler.step
    latents, sigma, direction = steps[-1]
    patch = 1 if name.startswith("flux2") else 2
    like = torch.empty(1, 1, 3 * patch, 5 * patch)

    def as_image(tensor):
        return unpack(tensor, like, patch) if tensor.ndim == 3 else tensor.flatten(1, -3)

    return as_image(latents), sigma[None], as_image(direction)


@torch.no_grad()
def loss_if_it_moves_along(recipe, model, noised, sigma, direction):
    """On the straight path that the scheduler follows: zero only for the same call and sign."""
    recipe.encoders.prepare_text({PROMPT: "the test"}, CPU)
    text = recipe.encoders.text(PROMPT)
    tensors = {f"embeddings/{key}": value[None] for key, value in text.items()}
    tensors |= {"latents": noised - sigma * direction, "noise": noised + (1 - sigma) * direction}
    tensors |= {"sigmas": sigma, "lengths": torch.tensor([len(text["text"])])}
    return float(recipe.losses(model, Batch(["one"], tensors)).values / direction.square().mean())


def test_the_call_and_the_target_are_the_pipelines_with_and_without_the_lora(
    name, run, pipeline, captioned
):
    stock = pipelines.load(pipeline(name))
    untrained = load_recipe(compose(fine_tune(pipeline(name), captioned)))
    RunGuards(base := untrained.build_model(), untrained.config.stability)
    step = last_step(stock, name)
    assert 0.1 < step[1] < 0.9 and loss_if_it_moves_along(untrained, base, *step) < 1e-9

    trained = steadytrain.load(run / "run")
    assert loss_if_it_moves_along(trained.recipe, trained.model, *step) > 1e-4
    stock.load_lora_weights(run / "diffusers")
    assert loss_if_it_moves_along(trained.recipe, trained.model, *last_step(stock, name)) < 1e-9

    guided = {"qwen_image": {"negative_prompt": ""}}.get(name, {})
    if name == "anima":
        stock.guider.enable()
    noise = torch.Generator().manual_seed(0)
    settings = {"num_inference_steps": 2, "max_sequence_length": TOKENS, **SIZE, **guided}
    (expected,) = stock(prompt=PROMPT, generator=noise, **settings).images
    (found,) = trained.generate(PROMPT, **SIZE)
    assert np.std(expected) > 1 and np.abs(np.int16(found) - expected).max() <= 1
    assert trained.generate(PROMPT, guidance=1.5, **SIZE) != [found]


@torch.no_grad()
def test_the_pipeline_decodes_our_latents_to_what_its_vae_makes_of_the_image(
    name, pipeline, captioned
):
    recipe = load_recipe(compose(fine_tune(pipeline(name), captioned)))
    dataset, stock = recipe.dataset("train"), pipelines.load(pipeline(name))
    dataset.prepare(CPU)

    class NoNoise:
        def standard_normal(self, shape, dtype):
            return np.zeros(shape, dtype)

        def normal(self):
            return 0.0

    latents = dataset.batch([4], [NoNoise()], training=False)["latents"]
    stock.scheduler.step = lambda output, timestep, sample, **_: [
        pack(latents, recipe.files.family.patch_size)
        if sample.ndim == 3
        else latents.view_as(sample)
    ]
    found = stock(
        prompt="a", num_inference_steps=2, max_sequence_length=TOKENS, output_type="pt", **SIZE
    )
    pixels = torch.from_numpy(to_pixels(Image.open(captioned / "4.png"), (20, 12), 3))[None]
    pixels = pixels[:, :, None] if name in ("anima", "qwen_image") else pixels
    expected = stock.vae.decode(stock.vae.encode(pixels).latent_dist.mean).sample.flatten(1, -3)
    assert relative_error(2 * found.images - 1, expected.clamp(-1, 1)) < 1e-4


def test_the_comfyui_export_has_names_that_its_loader_knows(name, run):
    ours = load_file(run / "diffusers/pytorch_lora_weights.safetensors")
    exported = load_file(run / "comfyui/comfyui_lora.safetensors")
    assert len(exported) == len(ours) > 40
    assert all(re.fullmatch(rf"{COMFYUI_NAMES[name]}\.lora_[AB]\.weight", key) for key in exported)
    # diffusers reads ComfyUI's names too, so it tells whether each went to the right layer.
    kind = type(pipelines.PIPELINES[name]())
    converted = kind.lora_state_dict(dict(exported))
    torch.testing.assert_close(dict(converted), ours, rtol=0, atol=0)


def test_a_caption_counts_as_too_long_just_when_the_pipeline_cuts_it(name, pipeline, captioned):
    recipe = load_recipe(compose(fine_tune(pipeline(name), captioned)))
    prompts = ["a " * words for words in range(1, 70)]
    longest = max((p for p in prompts if not recipe.encoders.too_long(p)), key=len)
    assert len(longest) > 8
    for start, is_whole in [(longest[2:], True), (longest + "a " * 12, False)]:
        pair = [f"{start}red", f"{start}blue"]
        recipe.encoders.prepare_text(dict.fromkeys(pair, "the test"), CPU)
        red, blue = (recipe.encoders.text(prompt)["text"] for prompt in pair)
        assert torch.equal(red, blue) != is_whole


@torch.no_grad()
def test_a_loss_does_not_depend_on_the_other_captions_in_its_batch(name, run):
    trained = steadytrain.load(run / "run")
    (dataset := trained.recipe.dataset("train")).prepare(CPU)

    def losses(*indices):
        batch = dataset.batch(indices, list(map(np.random.default_rng, indices)), training=False)
        return trained.recipe.losses(trained.model, batch).values

    torch.testing.assert_close(losses(0, 3), torch.cat([losses(0), losses(3)]))


@torch.no_grad()
def test_a_runs_own_file_states_alpha_and_diffusers_never_misreads_it(name, run, pipeline):
    tensors = load_file(run / "run/model.safetensors")
    layers = {key.removesuffix(".lora_A.default.weight") for key in tensors if ".lora_A." in key}
    assert {float(tensors[f"{layer}.alpha"]) for layer in layers} == {12}  # as ComfyUI looks it up
    stock = pipelines.load(pipeline(name))
    try:
        stock.load_lora_weights(run / "run", weight_name="model.safetensors", adapter_name="a")
    except (ValueError, KeyError, IndexError):
        return
    for layer in layers:
        if hasattr(module := stock.transformer.get_submodule(layer), "lora_A"):
            down, up = (tensors[f"{layer}.lora_{m}.default.weight"] for m in "AB")
            torch.testing.assert_close(module.get_delta_weight("a"), 3 * up @ down)
