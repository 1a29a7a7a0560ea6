"""The stem, the edge loss, rotary positions, routing, and alignment with and without a teacher."""

import json

import numpy as np
import pytest
import torch

import steadytrain
from helpers import assert_same, build, dit_methods, hook, relative_error, small
from steadytrain.nn import SelfAttention
from steadytrain.testing import check_recipe
from steadytrain_recipes.dit.dino import Dino
from steadytrain_recipes.dit.edges import EdgesConfig
from steadytrain_recipes.dit.positions import rotary_positions
from steadytrain_recipes.dit.routing import Route


def inputs_of(batch):
    return batch["images"], batch["timesteps"], batch["labels"]


def training_batch(recipe, indices):
    dataset = recipe.dataset("train")
    dataset.prepare(torch.device("cpu"))
    return dataset.batch(indices, list(map(np.random.default_rng, indices)), True)


def test_clean_prediction_learns_patches_that_are_wider_than_the_model(cli):
    def error(objective):
        narrow = ["model=dit_tiny", "model.width=16", "model.depth=1", "model.patch_size=8"]
        noise = ["diffusion.sigma_floor=0.001", "diffusion.shift=3"]  # so that the losses compare
        run = cli.train("dit", *narrow, *noise, f"diffusion.objective={objective}", steps=60)
        assert ("cannot learn to remove" in run.err) == (objective == "flow")
        return run.summary["metrics"]["valid/loss"]

    assert error("clean") < 0.9 < error("flow")


def test_the_edge_loss_minds_a_fine_error_more_than_a_broad_one_of_the_same_size():
    broad = torch.ones(1, 3, 4, 4)
    stripes = broad * torch.tensor([1, -1, 1, -1])
    errors = torch.cat([broad, stripes, stripes.mT])
    assert EdgesConfig().loss(errors).tolist() == [1, 1, 1]
    assert EdgesConfig(weight=1).loss(errors).tolist() == [0.5, 2.5, 2.5]
    assert EdgesConfig(weight=1).loss(errors[..., :1, :1]).tolist() == [1, 1, 1]


def test_the_edge_loss_is_on_by_default_in_training_alone(tones):
    (on, model, (batch,)), (off, _, _) = build("dit", tones), build("dit", tones, "edges.weight=0")
    assert not torch.allclose(on.losses(model, batch).values, off.losses(model, batch).values)
    assert_same(*(recipe.losses(model.eval(), batch).values for recipe in (on, off)))


def test_muon_trains_the_stems_convolutions_but_for_the_last(tones):
    recipe, model, _ = build("dit", tones)
    muon, _ = recipe.config.optim.build(model)
    names = {name for name, p in model.named_parameters() if p in {*muon.param_groups[0]["params"]}}
    assert {"stem.first.weight", "stem.after.0.branch.out.weight", "embed.weight"} < names
    assert not {"stem.last.weight", "label.weight", "positions"} & names


@torch.no_grad()
def test_rotary_attention_depends_on_offsets_along_both_axes():
    attention, pair = SelfAttention(16, 2, steadytrain.Stability()), torch.randn(1, 2, 16)
    angles = rotary_positions(4, 8).unflatten(0, (4, 4))

    def at(first, second):
        return attention(pair, None, torch.stack([angles[first], angles[second]]))

    torch.testing.assert_close(at((0, 0), (1, 2)), at((2, 1), (3, 3)))
    for other in [(0, 2), (1, 0), (2, 1)]:
        assert relative_error(at((0, 0), other), at((0, 0), (1, 2))) > 1e-3


@pytest.mark.parametrize("rope", [False, True])
def test_routed_tokens_skip_the_middle_blocks_and_keep_their_places(tones, rope):
    recipe, model, (batch,) = build(
        "dit", tones, "model.depth=3", "routing.share=0.75", f"model.rope={rope}"
    )
    kept = batch["kept_tokens"]
    assert kept.shape == (len(batch), 4) and len({*map(tuple, kept.tolist())}) > 1
    counts = []
    for block in model.blocks:
        block.register_forward_hook(lambda _, __, output: counts.append(output.shape[1]))
    recipe.losses(model, batch)
    assert counts == [16, 4, 16]

    _, hidden = model(*inputs_of(batch), Route(range(1, 2), kept), return_hidden=True)
    changed = (hidden[1] != hidden[0]).any(-1).nonzero()[:, 1].view_as(kept)
    assert_same(changed, kept.sort().values)
    shuffled = Route(range(1, 2), torch.rand(len(batch), 16).argsort())
    torch.testing.assert_close(model(*inputs_of(batch), shuffled), model(*inputs_of(batch)))


def test_layer_sync_moves_only_the_early_block(tones):
    recipe, model, (batch,) = build("dit", tones, "layer_sync.weight=0.5", "edges.weight=0")
    synced = recipe.losses(model, batch)
    plain = recipe.losses(model.eval(), batch)
    torch.testing.assert_close(synced.values, plain.values + 0.5 * synced.metrics["layer_sync"])
    synced.metrics["layer_sync"].sum().backward()
    assert [block.mlp.out.weight.grad is None for block in model.blocks] == [False, True]


def test_the_teachers_features_are_cached_and_follow_a_flip(cli, tones, tiny_dino, monkeypatch):
    settings = [f"repa.teacher={tiny_dino}", "data.flip=true"]
    batch = training_batch(recipe := build("dit", tones, *settings)[0], range(8))
    images = torch.tensor(np.array([recipe.dataset("train").labelled(n)[0] for n in range(8)]))
    is_flipped = (batch["images"] != images).flatten(1).any(1)
    expected = Dino(str(tiny_dino), "", "").eval().patches(images.expand(-1, 3, -1, -1), 4)
    expected[is_flipped] = expected[is_flipped].flip(2)
    assert 0 < is_flipped.sum() < 8
    assert (
        torch.cosine_similarity(batch["features"].float(), expected.flatten(1, 2), -1).min() > 0.999
    )

    monkeypatch.setattr(Dino, "patches", None)
    assert_same(training_batch(recipe, range(8))["features"], batch["features"])


def test_repa_aligns_the_model_and_leaves_no_trace_in_an_export(cli, tiny_dino):
    def aligned(weight):
        return cli.train(
            "dit",
            f"repa.teacher={tiny_dino}",
            f"repa.weight={weight}",
            "trainer.log_every=10",
            steps=30,
        )

    unweighted, run = aligned(0), aligned(0.5)
    assert run.metrics[-1]["train/repa"] < 0.5 * unweighted.metrics[-1]["train/repa"]
    assert cli("export", run.dir, "--out", "export").status == 0
    assert str(tiny_dino) not in (run.dir.parent / "export/config.json").read_text()
    assert not any("projector" in name for name in steadytrain.load("export").model.state_dict())
    scores = json.loads(cli("eval", run.dir, "repa.teacher=./gone", "--json").out)
    assert scores == pytest.approx(run.summary["metrics"])


def test_all_methods_together_keep_the_contract(tones, tiny_dino):
    assert check_recipe(*small("dit", tones), *dit_methods(tiny_dino)) is None


def test_all_methods_together_are_healed_and_resume_exactly(cli, tiny_dino):
    dies = [
        "trainer.precision=fp16",
        "stability=none",
        "stability.heal=true",
        *hook("LargeBranches"),
    ]
    settings = [*dit_methods(tiny_dino), *dies, "checkpoint.every_steps=3"]
    whole = cli.train("dit", *settings, steps=6)
    assert whole.summary["healed"][0]["cure"][0] == "stability.fp32_residual=true"
    assert "stability.fp32_residual=true" in cli("diagnose", whole.dir).out
    cli.train("dit", *settings, *hook("Crash", step=5), steps=6, into="broken")
    refused = cli.train("dit", *settings, "repa.teacher=null", steps=6, into="broken")
    assert "repa.teacher was" in refused.err
    assert_same(cli.train("dit", *settings, steps=6, into="broken").weights, whole.weights)


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ("routing.share=0.5", "Set model.depth to at least 3"),
        ("layer_sync.weight=1 layer_sync.block=2", "Make layer_sync.block less"),
        ("repa.teacher=./gone", "Fix repa.teacher"),
        ("repa.teacher=./gone repa.block=3", "Use 1 to 2"),
        ("model.rope=true model.width=12 model.heads=2", "multiple of 4 x heads"),
        ("sampling.guidance_above=800 sampling.guidance_below=200", "Swap them"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_training(cli, settings, fix):
    run = cli.train("dit", *settings.split())
    assert run.status == 2 and fix in run.err and not (run.dir / "metrics.jsonl").exists()


def test_an_sde_sample_depends_on_its_seed_and_not_on_its_batch(cli):
    model = steadytrain.load(cli.train("dit", steps=10).dir)
    alone, among, ode = (
        np.asarray(model.sample(count, ["3"], sampler=sampler, steps=6)["3"][0], int)
        for count, sampler in [(1, "sde"), (5, "sde"), (1, "ddim")]
    )
    assert abs(alone - among).max() <= 1 < abs(alone - ode).max()
