"""Latent DiT, on a small VAE that the tests make."""

import json
import shutil
import threading

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from PIL import Image

import steadytrain
from steadytrain.config.compose import compose
from steadytrain.data import to_pixels
from steadytrain.recipe import load_recipe
from steadytrain_recipes.images import latents

LATENT = ["data.train=pictures", "vae.pretrained=vae"]


def write_vae(folder, **settings):
    vae = AutoencoderKL(
        block_out_channels=[8, 8],
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        norm_num_groups=2,
        **{"scaling_factor": 0.9, "shift_factor": 0.25} | settings,
    )
    vae.save_pretrained(folder)
    return vae.eval()


@pytest.fixture
def vae(cli, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(12):
        (folder := tmp_path / "pictures" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(16, 20, 3), dtype=np.uint8)).save(
            folder / f"{number:02}.png"
        )
    return write_vae(tmp_path / "vae")


@pytest.fixture
def encoded(monkeypatch):
    """The dtype and number of the images of each call of the encoder."""
    calls, encode = [], AutoencoderKL.encode

    def counted(vae, pixels):
        result = encode(vae, pixels)
        calls.append((result.latent_dist.mean.dtype, len(pixels)))
        return result

    monkeypatch.setattr(AutoencoderKL, "encode", counted)
    return calls


def test_batches_hold_scaled_draws_from_the_posterior_of_each_view(vae):
    recipe = load_recipe(compose(["recipe=dit", *LATENT, "data.flip=true"]))
    dataset = recipe.dataset("train")
    dataset.prepare(torch.device("cpu"))
    rngs = [np.random.default_rng(seed) for seed in range(4000)]
    pixels = torch.from_numpy(to_pixels(Image.open("pictures/a/00.png"), 16, 3))
    with torch.no_grad():
        means = vae.encode(torch.stack([pixels, pixels.flip(-1)])).latent_dist.mean
    for training, expected in [(False, means[0]), (True, means.mean(0))]:
        drawn = dataset.batch([0] * len(rngs), rngs, training)["images"]
        torch.testing.assert_close(drawn.mean(0), (expected - 0.25) * 0.9, atol=0.08, rtol=0)


def test_images_are_decoded_at_once_and_the_vae_moves_once(vae, monkeypatch):
    meeting, moves = threading.Barrier(2, timeout=20), []

    def when_two_decode(*arguments):
        meeting.wait()
        return to_pixels(*arguments)

    dataset = load_recipe(compose(["recipe=dit", *LATENT, "data.flip=true"])).dataset("train")
    monkeypatch.setattr(latents, "to_pixels", when_two_decode)
    monkeypatch.setattr("steadytrain.data.cache._ROWS_IN_A_FILE", 4)
    for name in ("to", "cpu"):
        monkeypatch.setattr(AutoencoderKL, name, lambda *_, name=name: moves.append(name))
    dataset.prepare(torch.device("cpu"))
    assert moves == ["to", "cpu"]


def test_latents_are_computed_once_in_fp32_and_again_when_anything_changes(
    cli, vae, encoded, tmp_path
):
    def computed(*overrides):
        encoded.clear()
        given = ["trainer.precision=fp16", "data.flip=false", *overrides]
        assert cli.train("dit", *LATENT, *given).status == 0
        assert all(dtype == torch.float32 for dtype, _ in encoded)
        return sum(count for _, count in encoded)

    assert cli("check", "recipe=dit", *LATENT).status == 0 and not encoded
    assert [computed(), computed(), computed("vae.scale=2")] == [12, 0, 0]
    assert [computed("data.image_size=8"), computed("data.flip=true")] == [12, 24]
    Image.new("RGB", (16, 16)).save(tmp_path / "pictures/a/00.png")
    assert computed() == 12
    write_vae(tmp_path / "vae")
    assert computed() == 12


def test_a_latent_that_is_not_finite_names_its_file(cli, vae, monkeypatch, tmp_path):
    Image.new("RGB", (16, 16), "white").save(tmp_path / "pictures/b/03.png")
    encode = AutoencoderKL.encode
    monkeypatch.setattr(
        AutoencoderKL, "encode", lambda v, x: encode(v, x / (1 - x.mean((1, 2, 3), True)))
    )
    refused = cli.train("dit", *LATENT)
    assert (
        refused.status == 2 and "NaN or infinity for" in refused.err and "b/03.png" in refused.err
    )
    skipped = cli.train("dit", *LATENT, "data.skip_bad_samples=true")
    assert skipped.summary["unreadable_samples"] == 1 and "b/03.png" in skipped.err


def test_scale_and_shift_stay_with_the_model_and_an_export_holds_its_vae(cli, vae, tmp_path):
    run = cli.train("dit", *LATENT, steps=8)
    stored = steadytrain.load(run.dir)
    assert stored.recipe.assets["latent"]["scale"] == [0.9] * 4
    assert stored.recipe.assets["latent"]["shift"] == [0.25] * 4
    (expected,) = stored.sample(classes=["a"])["a"]
    assert (expected.size, expected.mode) == ((16, 16), "RGB")

    config = tmp_path / "vae/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"scaling_factor": 5}))
    shutil.move(tmp_path / "vae", tmp_path / "moved")
    assert "There is no folder" in cli("sample", run.dir, "--out", "s").err
    assert cli("sample", run.dir, "--out", "s", "--vae", "moved").status == 0
    assert np.abs(np.int16(Image.open("s/a/0000.png")) - expected).max() <= 1
    write_vae(tmp_path / "other")
    assert "another VAE" in cli("sample", run.dir, "--out", "s", "--vae", "other").err

    assert cli("export", run.dir, "vae.pretrained=moved", "--out", "out").status == 0
    for gone in ("moved", "pictures", run.dir):
        shutil.rmtree(gone)
    assert steadytrain.load("out").sample(classes=["a"])["a"] == [expected]


def test_a_pipeline_folder_with_statistics_by_channel(cli, vae, tmp_path):
    write_vae(tmp_path / "pipeline/vae", latents_mean=[1, 2, 3, 4], latents_std=[1, 1, 2, 2])
    run = cli.train("dit", *LATENT, "vae.pretrained=pipeline")
    latent = steadytrain.load(run.dir).recipe.assets["latent"]
    assert (latent["scale"], latent["shift"]) == ([0.9, 0.9, 0.45, 0.45], [1, 2, 3, 4])
    assert "Try vae.scale=" in cli.train("dit", *LATENT, "vae.scale=0.01").err
    assert "multiple of the VAE's 2" in cli.train("dit", *LATENT, "data.image_size=15").err
