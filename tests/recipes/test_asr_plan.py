"""The keys of asr_ctc that follow from the corpus, the run's length and the machine."""

import numpy as np
import pytest
import torch
import yaml
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import steadytrain
from helpers import assert_same, build, hook, tone_words
from steadytrain.config.compose import compose
from steadytrain.data import Clip
from steadytrain.data.speech.utterances import Listed, Utterances, packed
from steadytrain.recipe import load_recipe
from steadytrain_recipes.asr.augment import warp_frequencies
from steadytrain_recipes.asr.distortion import distort, draw_distortion
from steadytrain_recipes.asr_ctc import plan

U_NET = ["model.outer_depth=3", "model.norm_groups=0", "model.extra_convolutions=1"]


def planned(hours, *overrides, speed=1.0, words=10_000, letters_per_second=0.01):
    """For a corpus of 300 long utterances, which is never read."""
    rng, seconds = np.random.default_rng(0), hours * 12
    count = max(round(seconds * letters_per_second / 5), 10)
    texts = [" ".join(map(str, rng.integers(words, size=count))) for _ in range(300)]
    rows = [(Listed("", "", "", text), Clip("", 0, seconds), text) for text in texts]
    config = load_recipe(compose(["recipe=asr_ctc", "data.workers=0", *overrides])).config
    config._speed = speed
    plan.choose_for_training(config, Utterances(next(packed([(0, rows)]))), None)
    plan.choose_validation(config, hours * 3600, 900)
    return config


def test_the_model_grows_with_the_budget_and_the_machine_as_far_as_the_corpus_allows():
    def width(hours, minutes, speed=1.0):
        return planned(hours, f"trainer.max_minutes={minutes}", speed=speed).model.width

    assert width(5, 1) < width(5, 4) < width(5, 20) < width(5, 60) == width(5, 600)
    assert width(0.5, 60) < width(5, 60) == width(500, 60) < width(500, 60, speed=200)


def test_only_a_run_that_repeats_its_data_is_regularised():
    short, long = (planned(5, f"trainer.max_minutes={minutes}") for minutes in (2, 60))
    assert short.model.dropout == 0 < long.model.dropout
    assert short.augment.frequency_masks == 0 < long.augment.frequency_masks
    assert short.augment.time_masks_per_second == 0 < long.augment.time_masks_per_second
    assert short.augment.distortion == 0 < planned(5, "trainer.max_epochs=60").augment.distortion
    assert short.data.batch_seconds < long.data.batch_seconds


def test_digits_get_the_tiny_model():
    config = planned(0.7, "trainer.max_minutes=9", words=10)
    assert (
        config.model
        == load_recipe(compose(["recipe=asr_ctc", "model=conformer_tiny"])).config.model
    )


def test_tokens_and_frames_follow_the_corpus():
    large = planned(100, "trainer.max_epochs=30")
    assert (large.tokenizer.kind, large.features.mels) == ("sentencepiece", 80)
    assert planned(5).tokenizer.vocab_size < large.tokenizer.vocab_size
    assert planned(0.1).tokenizer.kind == "auto"  # which then gives characters
    for kind in ("char", "auto"):  # a few subwords leave nearly as many tokens as letters
        by_speed = (planned(0.5, f"tokenizer.kind={kind}", letters_per_second=n) for n in (15, 30))
        assert [config.model.subsampling for config in by_speed] == [4, 2]


@pytest.mark.parametrize("given", ["heads=3", "heads=6", "width=40", "norm_groups=3", "depth=9"])
def test_a_key_that_is_given_stays_and_the_others_fit_it(given):
    name, value = given.split("=")
    model = planned(5, "trainer.max_minutes=20", f"model.{given}").model
    assert getattr(model, name) == int(value) and model.outer_depth


def test_choices_are_logged_stored_and_kept(cli, tones, monkeypatch):
    monkeypatch.setattr(plan, "SIZES", [plan.SIZES[0], plan.Size(0, 0, 16, 1, 2, 2, 1, 4, 12)])
    given = ["train", "recipe=asr_ctc", f"data.train={tones}", "trainer.max_steps=4"]
    whole = cli(*given, "run.dir=whole")
    assert "model.width=16" in whole.err and "features.mels=12" in whole.err
    assert cli(*given, "run.dir=run", *hook("Signal", step=2, name="SIGTERM")).status != 2

    monkeypatch.setattr(plan, "SIZES", plan.SIZES[:1])  # as on another machine
    assert "Resuming after step 2" in cli(*given, "run.dir=run").err
    runs = [steadytrain.load(name) for name in ("whole", "run")]
    assert_same(*(run.model.state_dict() for run in runs))
    with open("run/config.yaml") as file:  # noqa: PTH123
        stored = yaml.safe_load(file)
    assert stored["model"]["width"] == 16 and "auto" not in stored["model"].values()
    assert cli(*given, "run.dir=run", "model.width=32").status == 2

    tuned = cli(*given, "run.dir=tuned", "run.init_from=run")
    assert tuned.status == 0 and "Skipped" not in tuned.err


def test_padding_never_reaches_a_real_frame_of_the_u_net(tones):
    _, model, _ = build("asr_ctc", tones, *U_NET)
    audio = torch.tensor(tone_words("do re mi fa")).float()
    clips = [audio[: 9000 + 640 * frames] for frames in range(5)]  # odd and even counts
    together, frames = model.eval()(pad_sequence(clips, True), torch.tensor([*map(len, clips)]))
    for row, clip in enumerate(clips):
        alone, _ = model(clip[None], torch.tensor([len(clip)]))
        torch.testing.assert_close(together[row, : frames[row]], alone[0], rtol=0, atol=1e-4)


def test_a_warp_moves_the_bins():
    ramp = torch.arange(4.0).expand(1, 2, 4)
    assert warp_frequencies(ramp, bins := torch.tensor([[0, 0.5, 2.25, 3]]))[0, 1].equal(bins[0])


@pytest.mark.parametrize("frames", [1, 2, 30, 250])
def test_a_distortion_keeps_the_frames_in_order_and_leaves_the_padding(frames):
    drawn = torch.tensor(draw_distortion(frames, 3, np.random.default_rng(0)))
    ramp, drawn = (
        functional.pad(x, (0, 0, 0, 3))[None]
        for x in (torch.arange(frames + 0.0)[:, None].expand(-1, 8), drawn)
    )
    assert distort(ramp, drawn)[0, frames:].eq(0).all()
    drawn[..., 1:] = 0
    read = distort(ramp, drawn)[0, :frames, 0]
    assert read.diff().gt(0).all() and (read[0], read[-1]) == (0, frames - 1)
    assert read.equal(ramp[0, :frames, 0]) == (frames <= 2)


@pytest.mark.parametrize(
    ("key", "name"), [("frequency_warp", "warped_bins"), ("distortion", "distortion")]
)
def test_features_are_changed_only_in_training(tones, key, name):
    recipe, model, [batch] = build("asr_ctc", tones, f"augment.{key}=0.2")
    warped = recipe.losses(model.eval(), batch).values
    del batch.tensors[name]
    assert not warped.allclose(recipe.losses(model, batch).values)
    rng = np.random.default_rng(0)
    assert name not in recipe.dataset("train").batch([0], [rng], False).tensors


def test_consistency_costs_nothing_until_the_views_differ(tones):
    def losses(weight, *settings):
        recipe, model, [batch] = build("asr_ctc", tones, f"consistency={weight}", *settings)
        return recipe.losses(model.eval(), batch).values

    unmasked = ["augment.time_masks_per_second=0", "augment.frequency_masks=0"]
    torch.testing.assert_close(losses(5, *unmasked), losses(0, *unmasked))
    masked = ["augment.masks_after_steps=0", "augment.masks_after_epochs=0"]
    penalties = losses(5, *masked) - losses(1, *masked)
    assert penalties.min() >= 0 and penalties.mean() > 0
