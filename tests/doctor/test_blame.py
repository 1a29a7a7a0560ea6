"""Which sample is to blame: in batches of any layout, in a batch of one, or none but the draw."""

import json
import math
import random
from itertools import accumulate

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional
from torch.nn.utils import rnn

from faults import BAD_ROW, WIDTH, Apply, Around, mean_square, rows
from steadytrain import StepGuard, StepKind, diagnose
from steadytrain_recipes.dit import Dit
from steadytrain_recipes.dit.dataset import ImageDataset

LENGTHS = [5, 9, 4, 7]
EQUAL = [6] * 4


def owners(clips):
    return torch.repeat_interleave(torch.tensor([len(clip) for clip in clips]))


def from_positions(batch):
    starts = (batch["position_ids"][0] == 0).nonzero().flatten().tolist()
    return batch["x"][0].tensor_split(starts[1:])


LAYOUTS = {  # how a batch is made of clips, and how the loss gets them back
    "lengths": (lambda c: (torch.cat(c), [len(x) for x in c]), lambda b: b[0].split(b[1])),
    "arrays": (
        lambda c: {"x": torch.cat(c), "n": np.array([len(x) for x in c])},
        lambda b: b["x"].split(b["n"].tolist()),
    ),
    "offsets": (
        lambda c: {"x": torch.cat(c), "cu": torch.tensor([0, *accumulate(map(len, c))])},
        lambda b: b["x"].split(b["cu"].diff().tolist()),
    ),
    "positions": (
        lambda c: {
            "x": torch.cat(c)[None],
            "position_ids": torch.cat([torch.arange(len(x)) for x in c])[None],
        },
        from_positions,
    ),
    "owners": (
        lambda c: {"x": torch.cat(c), "owner": owners(c), "y": torch.rand(len(c))},
        lambda b: [b["x"][b["owner"] == number] for number in range(len(b["y"]))],
    ),
    "last dimension": (
        lambda c: {"x": torch.cat(c).T, "n": torch.tensor([len(x) for x in c])},
        lambda b: b["x"].T.split(b["n"].tolist()),
    ),
    "PackedSequence": (lambda c: rnn.pack_sequence(c, False), rnn.unpack_sequence),
    "list": (list, list),
    "list of dicts": (lambda c: [{"x": x} for x in c], lambda b: [each["x"] for each in b]),
    "list of pairs": (lambda c: [(x, "text") for x in c], lambda b: [x for x, _ in b]),
    "dict of lists": (lambda c: {"x": c, "y": torch.rand(len(c))}, lambda b: b["x"]),
    "tuple of tuples": (lambda c: (tuple(c), tuple({"y": x[0]} for x in c)), lambda b: b[0]),
}


@pytest.mark.parametrize(("value", "cause"), [(0, "undefined_operation"), (math.nan, "bad_input")])
@pytest.mark.parametrize("lengths", [LENGTHS, EQUAL], ids=["uneven", "equal"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sample_is_found_in_any_layout(layout, lengths, value, cause):
    collate, unpack = LAYOUTS[layout]
    clips = [torch.rand(length, WIDTH) + 0.1 for length in lengths]
    clips[2][1:3] = value

    def loss_fn(model, batch):
        return sum(model(clip.log()).mean() for clip in unpack(batch))

    report = diagnose(nn.Linear(WIDTH, 1), loss_fn, collate(clips))
    assert (report.cause, report.samples, report.blame) == (cause, [2], "samples"), report


def test_listed_samples_are_named_by_their_own_ids_and_files():
    batch = [{"x": torch.rand(n, WIDTH), "id": f"u{n}", "path": f"{n}.npy"} for n in LENGTHS]
    batch[1]["x"][0, 0] = math.inf
    report = diagnose(nn.Linear(WIDTH, 1), lambda m, b: sum(m(s["x"]).sum() for s in b), batch)
    assert (report.samples, report.files) == (["u9"], ["9.npy"])


@pytest.mark.parametrize("size", [2, 6])
@pytest.mark.parametrize("fields", [1, 2])
def test_a_list_of_fields_is_not_taken_for_samples(fields, size):
    batch = [torch.rand(size, WIDTH) + 0.1 for _ in range(fields)]
    batch[0][-1] = 0
    report = diagnose(nn.Linear(WIDTH, WIDTH), lambda m, b: (m(b[0].log()) - b[-1]).sum(), batch)
    assert report.samples == [size - 1]


def test_a_batch_that_cannot_be_cut_blames_no_one_and_clears_no_one():
    def loss_fn(model, batch):
        assert torch.equal(batch, whole)
        return mean_square(model, batch)

    whole = rows(0.0)
    report = diagnose(Around(Apply(lambda x: x.abs().log())), loss_fn, whole)
    assert (report.origin.op, report.samples, report.blame) == ("log", [], "unknown")
    assert "could not tell" in str(report)


@pytest.mark.parametrize(
    ("batch", "loss", "blamed"),
    [
        ({"mask": torch.zeros(1, 5)}, lambda y, b: (y * b["mask"]).sum() / b["mask"].sum(), [0]),
        ({"keep": torch.zeros(1, 5).bool()}, lambda y, b: y[b["keep"]].mean(), [0]),
        ({"frames": torch.tensor([1])}, lambda y, b: y[0, : b["frames"][0]].std(), [0]),
        ({"tokens": torch.tensor([0])}, lambda y, b: y.sum() / b["tokens"].sum(), [0]),
        ({}, lambda y, b: (y - 100).log().sum(), []),
        ({}, lambda y, b: y.std(0).sum(), []),  # the batch is too small, not its sample
    ],
)
def test_a_lone_sample_is_blamed_only_if_another_would_pass(batch, loss, blamed):
    batch = batch | {"x": rows()[:1]}
    report = diagnose(nn.Linear(WIDTH, 1), lambda m, b: loss(m(b["x"])[..., 0], b), batch)
    assert (report.cause, report.samples) == ("undefined_operation", blamed), report
    assert ("samples named" in report.advice) == bool(blamed)


@pytest.mark.parametrize("size", [1, 6])
@pytest.mark.parametrize("source", ["torch", "generator", "python", "numpy"])
def test_a_random_draw_is_blamed_and_not_the_sample_that_met_it(source, size):
    generator = torch.Generator()
    draw = {
        "torch": lambda n: torch.randint(40, (n,)),
        "generator": lambda n: torch.randint(40, (n,), generator=generator),
        "python": lambda n: torch.tensor([random.randrange(40) for _ in range(n)]),
        "numpy": lambda n: torch.from_numpy(np.random.randint(40, size=n)),
    }[source]

    def seeded(seed):
        for seeder in (torch.manual_seed, generator.manual_seed, random.seed, np.random.seed):
            seeder(seed)
        return seed

    def loss_fn(model, batch):
        return (model(batch["x"]).square().mean((1, 2)) / draw(len(batch["x"]))).mean()

    model, batch = Around(nn.Tanh()), {"x": rows()[:size], "path": list("abcdef")[:size]}
    seeded(next(seed for seed in map(seeded, range(999)) if 0 in draw(size)))
    report = diagnose(model, loss_fn, batch)
    assert (report.blame, report.samples, report.files) == ("draw", [], []), report
    assert "random draw" in str(report)


def test_a_bad_sample_is_still_blamed_in_a_step_with_dropout():
    model = Around(nn.Sequential(Apply(lambda x: x.abs().log()), nn.Dropout()))
    assert diagnose(model, mean_square, rows(0.0)).samples == [BAD_ROW]


def test_a_draw_that_a_recipes_dataset_made_is_blamed_also_in_a_new_process(cli, monkeypatch):
    batch, losses = ImageDataset.batch, Dit.losses

    def with_divisor(self, indices, rngs, training):
        made = batch(self, indices, rngs, training)
        made.tensors["snr"] = torch.tensor([float(rng.random() > 0.03) for rng in rngs])
        return made

    def weighted(self, model, samples):
        found = losses(self, model, samples)
        found.values = found.values / samples["snr"]
        return found

    monkeypatch.setattr(ImageDataset, "batch", with_divisor)
    monkeypatch.setattr(Dit, "losses", weighted)
    run = cli.train("dit", steps=6)
    incident = next((run.dir / "incidents").iterdir())
    stored = json.loads((incident / "report.json").read_text())
    for report in (stored, json.loads(cli("diagnose", incident, "--json").out)):
        assert (report["blame"], report["samples"], report["files"]) == ("draw", [], [])


RAISERS = {
    "validation": lambda y: Categorical(logits=y, validate_args=True).entropy().mean(),
    "kernel": lambda y: functional.binary_cross_entropy(y.sigmoid(), torch.ones_like(y)),
    "sampling": lambda y: y.mean() * torch.multinomial(y.softmax(-1).flatten(0, 1), 1).sum(),
    "python": lambda y: y.mean() * int(y.sum().item()),
    "numpy": lambda y: y.mean() * np.asarray_chkfinite(y.detach().numpy()).max(),
}


@pytest.mark.parametrize("raiser", RAISERS)
def test_an_exception_that_a_nan_causes_is_a_failed_step(raiser):
    def loss_fn(model, batch):
        return RAISERS[raiser](model(batch))

    model = Around(Apply(lambda x: x / x.norm(dim=-1, keepdim=True)))
    report = diagnose(model, loss_fn, rows(0.0))
    assert (report.origin.op, report.samples) == ("div", [BAD_ROW]), report
    assert "then raised" in report.explanation
    guard = StepGuard(model, torch.optim.SGD(model.parameters(), 0.1))
    verdict = guard.accumulate(loss_fn, [rows(0.0), rows()])
    assert (verdict.kind, verdict.report.samples) == (StepKind.NON_FINITE, [BAD_ROW])
    assert guard.step(loss_fn, rows()).updated


def test_an_overflow_that_raises_gets_its_cure():
    model = Around(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)))
    model.part[0].weight.data *= 2e5
    report = diagnose(model, lambda m, b: RAISERS["validation"](m(b).float()), 3 * rows(), "fp16")
    assert (report.cause, report.origin.module) == ("fp16_overflow", "part.0")
    assert report.cure == ["stability.fp32_modules=[part.0,part.1]"]


def test_any_other_exception_is_raised_as_it_is_even_after_a_nan():
    def loss_fn(model, batch):
        return model(batch).view(7).sum()

    model = Around(Apply(lambda x: x / x))
    with pytest.raises(RuntimeError, match="invalid for input of size"):
        diagnose(model, loss_fn, rows(0.0))
    with pytest.raises(RuntimeError, match="invalid for input of size"):
        StepGuard(model, torch.optim.SGD(model.parameters(), 0.1)).step(loss_fn, rows(0.0))
