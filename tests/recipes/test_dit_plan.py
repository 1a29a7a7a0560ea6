"""The keys of dit that follow from the images, the run's length and the machine."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import steadytrain
from helpers import assert_same, hook
from steadytrain.config.compose import compose
from steadytrain.data import ImageCorpus, read_images
from steadytrain.recipe import load_recipe
from steadytrain_recipes.dit import Dit, plan
from steadytrain_recipes.dit.recipe import EMBEDDED
from steadytrain_recipes.dit.survey import may_mirror, thumbnails


class Noise(ImageCorpus):
    def __init__(self, count, side, classes=10):
        self.ids, self.side = list(map(str, range(count))), side
        self.labels = [str(number % classes) for number in range(count)]

    def picture(self, index):
        pixels = np.random.default_rng(index).integers(256, size=(8, 8, 3), dtype=np.uint8)
        return Image.fromarray(pixels).resize((self.side, self.side))


@pytest.fixture
def planned(monkeypatch):
    def recipe_for(minutes, *overrides, count=50_000, side=32, classes=10, speed=1.0):
        monkeypatch.setattr(Dit, "_read", lambda *_: Noise(count, side, classes))
        recipe = load_recipe(compose(["recipe=dit", f"trainer.max_minutes={minutes}", *overrides]))
        recipe.config._speed = speed
        recipe.dataset("train")
        assert not any(map(recipe.config.is_open, ["model.width", "optim.lr", "data.batch_size"]))
        return recipe

    return recipe_for


def test_the_model_grows_with_the_budget_and_the_machine_as_far_as_the_corpus_allows(planned):
    def size(minutes, **given):
        model = planned(minutes, **given).config.model
        return model.depth * model.width**2

    assert size(1) < size(8) < size(60) < size(60, speed=200)
    assert size(600, count=300) < size(600, count=3000) < size(600)


def test_photos_are_as_large_as_the_run_can_learn_and_never_enlarged(planned):
    assert planned(5, side=500).images.size == 64
    assert planned(600, side=500, speed=200).images.size == 128
    assert [planned(600, side=side).images.size for side in (28, 32, 50)] == [28, 32, 48]
    assert planned(5, "data.image_size=96", side=500).images.size == 96


@pytest.mark.parametrize("side", [1, 2, 7, 8, 30, 31, 96, 256])
def test_any_size_gets_a_model_that_fits_it(planned, side):
    recipe = planned(5, f"data.image_size={side}", count=50)
    assert len(recipe.build_model().positions) <= max(64, side**2 * (side % 2))


def test_the_noise_grows_with_the_side_of_large_images(planned):
    configs = [planned(5, side=side, count=50).config for side in (16, 32, 64)]
    assert [config.diffusion.shift for config in configs] == [0.75, 0.75, 1.5]
    assert [config.sampling.shift for config in configs] == [3, 3, 6]


def test_a_long_run_has_a_lower_rate_and_a_longer_average(planned):
    short, long = (planned(minutes, speed=200).config for minutes in (0.01, 600))
    assert short.optim.lr > long.optim.lr and short.ema.decay < long.ema.decay
    assert short.data.batch_size < long.data.batch_size
    assert planned(5, "optim=adamw").config.optim.lr < planned(5).config.optim.lr


def test_samples_are_guided_if_they_can_be(planned):
    assert planned(5).config.sampling.guidance == 2.5
    assert planned(600).config.sampling.guidance == 1.75
    assert planned(5, count=10).config.sampling.guidance == 2.5  # no class has two images
    assert planned(5, classes=1).config.sampling.guidance == 1
    assert planned(5, "data.label_dropout=0").config.sampling.guidance == 1


def test_classes_whose_images_are_alike_are_guided_less():
    recipe = load_recipe(compose(["recipe=dit"]))
    recipe.dataset("train")
    assert 1.2 <= recipe.config.sampling.guidance <= 1.5


def test_only_images_that_pass_for_their_mirror_images_are_flipped(planned):
    class Arrows(Noise):
        """As many point left as right, and the class says which."""

        def picture(self, index):
            ramp = np.linspace(0, 120, 8)[:: 1 if index % 2 else -1, None]
            return Image.fromarray((np.asarray(super().picture(index)) / 2 + ramp).astype(np.uint8))

    assert planned(5).config.data.flip
    assert not may_mirror(thumbnails(read_images(EMBEDDED, "train")))
    assert not may_mirror(thumbnails(Arrows(400, 8, classes=2)))
    assert may_mirror(thumbnails(Arrows(250, 8, classes=1)))


@pytest.mark.parametrize(
    "given", ["heads=5", "width=40", "depth=9", "patch_size=2", "stem_channels=0"]
)
def test_a_key_that_is_given_stays_and_the_others_fit_it(planned, given):
    name, value = given.split("=")
    assert getattr(planned(20, f"model.{given}", "model.rope=true").config.model, name) == int(
        value
    )


def test_choices_are_logged_stored_and_kept(cli, monkeypatch):
    sizes = [plan.SIZES[0]._replace(width=width, stem_channels=8) for width in (16, 24)]
    monkeypatch.setattr(plan, "SIZES", sizes[:1])
    given = ["train", "recipe=dit", "trainer.max_steps=4", "sampling.steps=2"]
    assert "model.width=16" in cli(*given, "run.dir=whole").err
    assert cli(*given, "run.dir=run", *hook("Signal", step=2, name="SIGTERM")).status != 2

    monkeypatch.setattr(plan, "SIZES", sizes[1:])  # as on another machine
    assert "Resuming after step 2" in cli(*given, "run.dir=run").err
    assert_same(*(steadytrain.load(name).model.state_dict() for name in ("whole", "run")))
    assert ": auto" not in yaml.safe_dump(
        yaml.safe_load(Path("run/config.yaml").read_text())["model"]
    )
    assert cli(*given, "run.dir=run", "model.width=32").status == 2

    tuned = cli(*given, "run.dir=tuned", "run.init_from=run")
    assert tuned.status == 0 and "Skipped" not in tuned.err


def test_a_warm_start_from_a_released_run_keeps_its_model_and_objective(cli):
    source = Path(__file__).parents[1] / "released/0.2.0/dit"
    tuned = cli(
        "train", "recipe=dit", "trainer.max_steps=1", f"run.init_from={source}", "run.dir=run"
    )
    assert tuned.status == 0 and "Skipped" not in tuned.err and "another config" not in tuned.err
    assert steadytrain.load("run").config.diffusion == steadytrain.load(source).config.diffusion
