"""The doctor on models that are not ours, in a plain script."""

import copy
import inspect
import json
import math
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import faults
from fault_answers import ANSWERS, PART_IN_FP32, RESIDUAL
from faults import BAD_ROW, FAULTS, WIDTH, Apply, Around, mean_square, rows
from helpers import CPU, assert_same, relative_error
from steadytrain import InputError, Stability, diagnose, stabilize
from steadytrain.config.compose import compose
from steadytrain.nn import ctc_loss
from steadytrain.stability.cures import as_overrides, parse_overrides
from steadytrain.stability.precision import autocast


def examine(fault, **options):
    return diagnose(
        fault.model,
        fault.loss_fn,
        fault.batch,
        fault.precision,
        loss_scale=fault.loss_scale,
        **options,
    )


def own_step(model, loss_fn, batch, precision, scale=1.0):
    """The user's loop, with native kernels."""
    model.zero_grad()
    with torch.random.fork_rng([]), autocast(CPU, precision):
        loss = loss_fn(model, batch)
    (loss * scale).backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return loss.item(), torch.cat(gradients) / scale


def source_line(report):
    file, number = report.origin.source.split(":")
    module = faults if file == "faults.py" else inspect.getmodule(source_line)
    return inspect.getsource(module).splitlines()[int(number) - 1]


@pytest.mark.parametrize("name", FAULTS)
def test_the_twenty_faults(name):
    fault, (cause, phase, cure) = FAULTS[name](), ANSWERS[name]
    report = examine(fault)
    values = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    origin = values["origin"] or {}
    assert (values["cause"], origin.get("phase"), values["cure"]) == (cause, phase, cure), report
    assert (origin.get("module"), origin.get("op")) == (fault.module, fault.op)
    assert values["samples"] == ([BAD_ROW] if fault.has_bad_row else [])
    assert values["verified"] == bool(cure)
    assert (cause or "healthy") in str(report)


@pytest.mark.parametrize("name", [name for name, (*_, cure) in ANSWERS.items() if cure])
def test_each_cure_works_in_the_users_own_loop(name):
    fault = FAULTS[name]()
    step = (fault.model, fault.loss_fn, fault.batch)
    exact_loss, exact = own_step(*step, "fp32")

    def is_right():
        loss, gradient = own_step(*step, fault.precision, fault.loss_scale)
        if not exact.isfinite().all():
            return math.isfinite(loss) and gradient.isfinite().all()
        return (
            loss == pytest.approx(exact_loss, rel=0.01) and relative_error(gradient, exact) < 0.05
        )

    cure = examine(fault).cure
    assert not is_right()
    stabilize(fault.model, cure)
    assert is_right()
    assert examine(fault).cause is None


def test_the_details_of_a_report():
    assert "has 8 frames and needs 9" in str(examine(faults.unalignable_transcript()))
    assert ".sqrt()" in source_line(examine(faults.square_root_at_zero()))
    assert "/ snr" in source_line(examine(faults.singular_loss_weight()))
    assert examine(faults.non_finite_weights()).origin.tensor == "head.weight"
    assert examine(faults.infinite_gradient_norm()).origin.tensor == "embed.weight"
    assert "did not reproduce" in str(examine(faults.does_not_recur()))
    overflow = examine(faults.attention_logit_overflow())
    assert overflow.origin.inputs[0].startswith("float16 [6, 5, 64]: 3")
    assert "none is to blame" in str(overflow)


def test_branches_of_40000_get_the_flag_and_are_covered_as_near_the_limit():
    report = diagnose(
        faults.TwoBlocks(gate=1, branch=40_000), mean_square, rows(), "fp16", loss_scale=4096
    )
    assert (report.origin.module, report.origin.op) == ("blocks.1.mlp_add", "add")
    assert report.cure == [RESIDUAL, "stability.fp32_modules=[blocks.0.mlp.out,blocks.1.mlp.out]"]


def loud_block(factor):
    block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
    block[0].bias.data = factor * torch.linspace(-1, 1, WIDTH)
    block[0].weight.data *= factor / 1000
    return block


def test_each_overflow_is_mended_in_turn_and_near_misses_are_covered():
    model = nn.Sequential(*map(loud_block, [1e5, 1, 4e4, 1e4, 1e5]))
    report = diagnose(model, mean_square, rows(), "fp16", loss_scale=4096)
    assert report.cure == ["stability.fp32_modules=['0.0','2.0','4.0']"]
    assert compose(["recipe=dit", *report.cure])["stability"]["fp32_modules"] == [
        "0.0",
        "2.0",
        "4.0",
    ]


def test_a_fault_in_every_block_of_a_deep_model_costs_few_replays():
    model = Around(nn.Sequential(*(loud_block(1e5) for _ in range(40))))
    report = diagnose(model, mean_square, rows(), "fp16", loss_scale=4096)
    assert report.cure == ["stability.fp32_modules=[part.*.0]"]
    assert report.replays < 20


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_harmless_non_finite_values_are_not_blamed_for_a_real_fault(precision):
    def mixed(x):
        discarded = torch.zeros_like(x).log()
        future = torch.ones(5, 5, dtype=torch.bool).triu(1)
        scores = (
            torch.empty(len(x), 5, 5, dtype=x.dtype).copy_(x @ x.mT).masked_fill_(future, -math.inf)
        )
        ratio = scores.softmax(-1) @ x / x
        return torch.where(torch.ones_like(x, dtype=torch.bool), ratio, discarded)

    report = diagnose(Around(Apply(mixed)), mean_square, rows(0.0), precision)
    assert (report.origin.op, report.samples) == ("div", [BAD_ROW])
    assert "ratio = " in source_line(report)


@dataclass
class Output:
    logits: torch.Tensor


class Awkward(nn.Module):
    """In-place operations, dropout, BatchNorm, tied weights, checkpointing, a dataclass output."""

    def __init__(self, factor, reentrant):
        super().__init__()
        self.embed, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head.weight = self.embed.weight
        self.norm = nn.BatchNorm1d(5)
        self.block = nn.Sequential(nn.Dropout(0.3), loud_block(factor), nn.ReLU(inplace=True))
        self.reentrant = reentrant

    def forward(self, x):
        x = self.norm(self.embed(x.mul_(2)))
        x = x + 0.1 * torch.randn_like(x) * random.random() * np.random.rand()
        return Output(self.head(checkpoint(self.block, x, use_reentrant=self.reentrant) + x))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("factor", [1, 1e5])
def test_an_awkward_model_is_diagnosed_and_left_as_it_was(factor, reentrant):
    def loss_fn(model, batch):
        return (model(batch["x"]).logits.float() - 1).square().mean()

    def state():
        gradients = [parameter.grad for parameter in model.parameters()]
        hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()]
        randoms = [torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1:3]]
        return copy.deepcopy(
            [model.state_dict(), gradients, batch, hooks, randoms, len(vars(model))]
        )

    model, batch = Awkward(factor, reentrant), {"x": rows()}
    model.head.bias.grad = torch.ones(WIDTH)
    before = state()
    with torch.no_grad(), autocast(CPU, "bf16"):  # wherever the caller happens to be
        report = diagnose(model, loss_fn, batch, "fp16", loss_scale=256)
    assert_same(state(), before)
    assert report.cure == ([] if factor == 1 else ["stability.fp32_modules=[block.1.0]"]), report
    assert (report.cause is None) == (factor == 1)


def test_a_fault_drawn_at_random_is_replayed_and_blamed_on_the_draw():
    def loss_fn(model, x):
        snr = torch.randint(8, (len(x),))
        return (model(x).square().mean((1, 2)) / snr).mean()

    model, batch = Around(nn.Tanh()), torch.randn(16, 5, WIDTH)
    torch.manual_seed(1)
    report = diagnose(model, loss_fn, batch)
    expected = (torch.randint(8, (16,)) == 0).nonzero().flatten().tolist()
    assert (report.blame, report.samples) == ("draw", [])
    assert f"It met {', '.join(f'row {row}' for row in expected)}, which" in report.explanation


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e29])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_corrupt_samples_are_named_by_id_and_file(value, precision):
    batch = {"x": rows(), "id": list("abcdef"), "path": [f"{name}.npy" for name in "abcdef"]}
    batch["x"][[1, 4], 0, 0] = value
    model = Around(Apply(torch.square))
    report = diagnose(model, lambda model, batch: mean_square(model, batch["x"]), batch, precision)
    assert (report.cause, report.samples, report.cure) == ("bad_input", ["b", "e"], [])
    assert (report.files, report.origin.tensor) == (["b.npy", "e.npy"], "batch['x']")


def test_a_batch_of_a_fixed_size_is_filled_with_repeats_of_the_rows_to_try():
    model = Around(Apply(lambda x: x.view(6, 5, WIDTH).abs().log()))
    report = diagnose(model, mean_square, rows(0.0))
    assert (report.origin.op, report.samples) == ("log", [BAD_ROW])


def test_bf16_that_rounds_timesteps_is_caught_though_finite():
    waves = Apply(lambda x: (x + 900).sin())
    report = diagnose(Around(waves), mean_square, rows(), "bf16")
    assert (report.cause, report.origin.module, report.cure) == (
        "precision_loss",
        "part",
        PART_IN_FP32,
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_torchs_own_transformer_is_healthy(precision):
    model = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True)
    batch = rows(), torch.arange(5) >= torch.tensor([5, 4, 3, 5, 1, 2])[:, None], rows()

    def loss_fn(model, batch):
        mask = torch.ones(5, 5, dtype=torch.bool).triu(1)
        return functional.mse_loss(model(batch[0], mask, batch[1]).float(), batch[2])

    assert diagnose(model, loss_fn, batch, precision).cause is None


def test_a_fault_is_followed_through_a_time_first_gru():
    x = torch.randn(7, 3, 4)
    x[4, 1, 0] = math.nan

    def loss_fn(model, batch):
        return functional.cross_entropy(model(batch[0])[0][-1], batch[1])

    report = diagnose(nn.GRU(4, 4), loss_fn, (x, torch.arange(3)))
    assert (report.cause, report.origin.tensor, report.samples) == ("bad_input", "batch[0]", [1])


def test_what_uninitialised_memory_holds_is_not_a_cause():
    model = Around(Apply(lambda x: torch.empty_like(x).copy_(x.abs().log())))
    torch.use_deterministic_algorithms(True)  # which fills such memory with NaN
    try:
        report = diagnose(model, mean_square, rows(0.0))
    finally:
        torch.use_deterministic_algorithms(False)
    assert (report.cause, report.origin.op) == ("undefined_operation", "log")


def test_an_lstm_is_healthy_in_fp16():
    model = Apply(lambda x, lstm: lstm(x)[0], lstm=nn.LSTM(WIDTH, 8, batch_first=True))
    assert diagnose(model, mean_square, rows(), "fp16").cause is None


def test_gradients_that_underflow_after_a_cure_get_a_loss_scale_and_no_larger_cure():
    inner = nn.Sequential(nn.Tanh(), Apply(lambda x: x * 1e4 * 1e-4), nn.Linear(WIDTH, WIDTH))
    model = Around(nn.Sequential(inner, loud_block(1e5)))
    batch = 100 * torch.randn(64, 64, WIDTH)  # many terms in the mean, so each gradient is tiny
    model.part[1][0].weight.data *= 1000
    model.embed.weight.data /= 100  # so that this layer's share of the gradient matters
    scaled = diagnose(model, mean_square, batch, "fp16", loss_scale=2**16)
    assert scaled.cure == ["stability.fp32_modules=[part.1.0]"]
    unscaled = diagnose(model, mean_square, batch, "fp16")
    assert unscaled.cure == scaled.cure
    assert unscaled.loss_scale > 1 and "GradScaler" in unscaled.advice
    stabilize(model, unscaled.cure)
    step = model, mean_square, batch
    exact = own_step(*step, "fp32")[1]
    assert relative_error(own_step(*step, "fp16", unscaled.loss_scale)[1], exact) < 0.05
    assert relative_error(own_step(*step, "fp16")[1], exact) > 0.05


def test_a_fault_that_no_trace_shows_is_found_from_the_top_down():
    class Coarse(torch.autograd.Function):
        """Its backward pass is right only in fp32."""

        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * (gradient.dtype == torch.float32)

    model = Around(nn.Sequential(nn.Tanh(), Apply(Coarse.apply), loud_block(1e5)))
    model.part[2][0].weight.data *= 1000
    (cure,) = diagnose(model, mean_square, rows(), "fp16", loss_scale=1024).cure
    # Any of these keeps that gradient in fp32.
    names = ("embed", "part.0", "part.1")
    assert cure in [f"stability.fp32_modules=[{name},part.2.0]" for name in names]


def test_rows_that_overflow_are_blamed_only_if_the_others_are_far_from_it():
    model, batch = Around(Apply(lambda x: (x * x).sin())), torch.ones(64, 5, WIDTH)
    model.embed.weight.data = torch.eye(WIDTH)
    batch[::9] = 300
    alone = diagnose(model, mean_square, batch, "fp16")
    assert (alone.cause, alone.samples) == ("fp16_overflow", list(range(0, 64, 9)))
    assert alone.replays < 20
    assert diagnose(model, mean_square, batch.clamp(min=200), "fp16").samples == []


@pytest.mark.parametrize("layout", ["concatenated", "time first"])
def test_other_ctc_layouts(layout):
    def loss_fn(model, batch):
        x = batch[0] if layout == "time first" else batch[0].transpose(0, 1)
        return model.ctc(model.encoder(x).log_softmax(-1), *batch[1:])

    fault = faults.unalignable_transcript()
    x, targets = fault.batch
    tensors = (x.transpose(0, 1), targets) if layout == "time first" else (x, targets.flatten())
    report = diagnose(fault.model, loss_fn, (*tensors, torch.full((6,), 8), torch.full((6,), 6)))
    assert (report.samples, report.cure) == ([BAD_ROW], ["stability.zero_infinity=true"])


@pytest.mark.parametrize("harmless", [torch.finfo(torch.float16).min, -1e9, math.nan])
@pytest.mark.parametrize("size", [1, 6])
def test_masks_and_missing_labels_are_not_bad_input(harmless, size):
    fault, extra = faults.linear_overflow(), torch.zeros(size, 5)
    extra[0, 3:] = harmless
    report = diagnose(
        fault.model, lambda m, batch: mean_square(m, batch[0]), (fault.batch[:size], extra), "fp16"
    )
    assert (report.cause, report.verified) == ("fp16_overflow", True)


def test_a_models_own_half_cast_is_undone_in_the_fp32_replay_and_by_the_cure():
    part = Apply(lambda x, linear: linear((1e5 * x).half()) / 1e5, linear=nn.Linear(WIDTH, WIDTH))
    report = diagnose(Around(part), mean_square, rows(), "fp16")
    assert (report.cause, report.origin.module) == ("fp16_overflow", "part")
    assert report.cure == PART_IN_FP32


def test_weights_that_forward_or_a_hook_would_change_and_gradients_outside_the_model():
    model, head = nn.Embedding(5, 4, max_norm=0.1), nn.Linear(4, 1)
    calls, before = [], model.weight.detach().clone()
    model.weight.register_post_accumulate_grad_hook(calls.append)
    assert diagnose(model, lambda model, ids: head(model(ids)).sum(), torch.arange(5)).cause is None
    assert_same(model.weight.detach(), before)
    assert (head.weight.grad, calls) == (None, [])
    model(torch.arange(5)).sum().backward()
    assert len(calls) == 1


def test_a_fault_is_found_behind_a_high_loss_scale_or_an_unused_nan():
    fault = faults.overflow_inside_a_norm()
    fault.loss_scale = 2.0**24
    assert examine(fault).cure == PART_IN_FP32
    model = Around(nn.BatchNorm1d(5))
    model.part.running_var[0] = math.nan
    assert diagnose(model, mean_square, rows()).origin.tensor == "part.running_var"


def test_a_stabilized_model_can_be_copied_and_compiled():
    fault = faults.linear_overflow()
    stabilize(fault.model, examine(fault).cure)
    duplicate = copy.deepcopy(fault.model)
    nn.init.constant_(fault.model.part.project.weight, math.nan)
    with autocast(CPU, "fp16"):
        assert torch.compile(duplicate, backend="eager")(fault.batch).isfinite().all()


def test_flags_that_only_the_loss_holds():
    def loss_fn(model, batch):
        x, frames = batch
        targets, lengths = torch.ones(len(x), 2, dtype=torch.long), torch.full((len(x),), 2)
        return ctc_loss(model(x), frames, targets, lengths, flags).values.mean()

    flags, step = Stability(zero_infinity=False), (Around(nn.Tanh()), loss_fn)
    batch = rows(), torch.tensor([5, 5, 2, 5, 5, 5])
    report = diagnose(*step, batch, stability=flags)
    assert (report.samples, report.cure) == ([2], ["stability.zero_infinity=true"])
    assert not flags.zero_infinity
    guards = stabilize(step[0], report.cure, flags)
    assert flags.zero_infinity and loss_fn(step[0], batch).isfinite()
    guards.remove()
    assert not flags.zero_infinity


def test_a_spoiled_buffer_is_named():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(5))
    model[0].weight.data *= 1e21
    report = diagnose(model, mean_square, rows())
    assert (report.cause, report.origin.tensor) == ("non_finite_buffer", "1.running_var")


def test_a_spent_budget_offers_no_cure():
    report = examine(faults.linear_overflow(), max_replays=3)
    assert (report.origin.module, report.cure, report.replays) == ("part.project", [], 3)
    assert "max_replays" in str(report)


def test_bad_arguments():
    model = Around(nn.Tanh())
    with pytest.raises(InputError, match="Did you mean 'fp16'"):
        diagnose(model, mean_square, rows(), "float16")
    with pytest.raises(InputError, match="one number"):
        diagnose(model, lambda model, batch: model(batch), rows())
    with pytest.raises(InputError, match=r"Did you mean 'stability\.fp32_norm'"):
        stabilize(model, ["stability.fp32_nrom=true"])


def test_cures_survive_being_written_as_overrides():
    cure = {"fp32_norm": True, "fp32_modules": ["1.10", "a.*.b", "*"], "grad_clamp": 1e-05}
    assert parse_overrides(as_overrides(cure)) == cure
    assert compose(["recipe=dit", *as_overrides(cure)])["stability"].items() >= cure.items()


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_on_a_gpu_dropout_masks_match_between_precisions(reentrant):
    def loss_fn(model, batch):
        return (model(batch).logits.float() - 1).square().mean()

    report = diagnose(
        Awkward(1e5, reentrant).cuda(), loss_fn, rows().cuda(), "fp16", loss_scale=256
    )
    assert report.cure == ["stability.fp32_modules=[block.1.0]"]
