"""The DiT recipe."""

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import assert_same, build
from steadytrain.config.compose import compose
from steadytrain.recipe import load_recipe

COLOURS = {"red things": (220, 30, 30), "blå": (30, 30, 220)}


def pixels(folder):
    return np.stack([np.asarray(Image.open(file)) for file in sorted(folder.rglob("*.png"))])


@pytest.mark.parametrize(
    ("objective", "sampler"), [("flow", "ode"), ("epsilon", "ddim"), ("v", "ddim")]
)
def test_it_learns_each_class_of_a_folder(cli, tmp_path, objective, sampler):
    for name, colour in COLOURS.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(17):
            Image.new("RGB", (4 + number % 2, 4), colour).save(f"data/{name}/{number}.png")
    method = [f"diffusion.objective={objective}", f"sampling.sampler={sampler}", "optim.lr=1e-2"]
    run = cli.train("dit", "data.train=data", *method, "model.depth=1", steps=200)
    assert cli("sample", run.dir, "--out", "out", "--per-class", 5, "--steps", 20).status == 0
    for name, colour in COLOURS.items():
        made = pixels(tmp_path / "out" / name)
        assert made.shape == (5, 4, 4, 3)
        assert np.abs(made.mean((0, 1, 2)) - colour).max() < 50


def test_previews_and_the_options_of_sample(cli, tmp_path):
    run = cli.train("dit", "trainer.validate_every=10", "sampling.guidance=3", steps=20)
    grids = sorted(run.dir.glob("previews/*.png"))
    assert [grid.stem for grid in grids] == ["step-00000010", "step-00000020"]
    assert f"previews/{grids[-1].name}" in run.out

    def sampled(name, *options):
        assert cli("sample", run.dir, "--out", name, "--per-class", 2, *options).status == 0
        return pixels(tmp_path / name)

    default = sampled("default")
    assert default.shape == (20, 8, 8)
    assert np.array_equal(sampled("same", "--guidance", 3), default)
    assert not np.array_equal(sampled("unguided", "--guidance", 1), default)
    assert not np.array_equal(sampled("reseeded", "--seed", 1), default)
    assert cli("sample", run.dir, "--out", "x", "--per-class", 0).status == 2
    assert cli("sample", run.dir, "--out", "x", "--guidance", -1).status == 2
    assert "Fix --out" in cli("sample", run.dir, "--out", grids[0]).err
    assert "does not transcribe" in cli("transcribe", run.dir, "a.wav").err


def test_validation_noise_is_fixed(cli):
    run = cli.train("dit", "optim.lr=0", "trainer.validate_every=1", steps=3)
    assert len({row["valid/loss"] for row in run.metrics}) == 1
    assert len({row["train/loss"] for row in run.metrics}) == 3


def test_labels_are_dropped_and_images_flipped_only_in_training(tones):
    dataset = build("dit", tones, "data.label_dropout=0.3", "data.flip=true")[0].dataset("train")
    train, valid = (
        dataset.batch(range(500), list(map(np.random.default_rng, range(500))), training)
        for training in (True, False)
    )
    assert (train["labels"] == 10).float().mean() == pytest.approx(0.3, abs=0.06)
    assert valid["labels"].max() == 9
    flipped = (train["images"] != valid["images"]).flatten(1).any(1)
    assert flipped.float().mean() == pytest.approx(0.5, abs=0.07)
    assert_same(train["images"][flipped], valid["images"][flipped].flip(-1))
    assert train["timesteps"].dtype == torch.float32


@pytest.mark.parametrize(("size", "millions"), [("s", 33), ("b", 130), ("l", 458), ("xl", 675)])
def test_model_sizes_match_the_papers(size, millions):
    config = load_recipe(compose(["recipe=dit", f"model=dit_{size}"])).config
    with torch.device("meta"):
        model = config.model.build(32, 4, 1000, config.stability)
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, rel=0.01)


def test_sample_draws_only_the_classes_that_are_asked_for(cli, tmp_path):
    run = cli.train("dit", steps=1)
    assert cli("sample", run.dir, "--class", "3", "--class=7", "--out", "some").status == 0
    assert sorted(folder.name for folder in (tmp_path / "some").glob("[!.]*")) == ["3", "7"]
    assert "has no class 'cat'" in cli("sample", run.dir, "--class", "cat", "--out", "some").err
    assert "does not take a prompt" in cli("sample", run.dir, "--prompt", "3", "--out", "some").err
