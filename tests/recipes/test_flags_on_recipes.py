"""Each flag on one step of the real recipes: the fault with it off, and the cure with it on."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from cuda_stand_ins import cuda_autocast
from helpers import (
    PLAIN_DIT,
    assert_same,
    build,
    hook,
    read_rows,
    relative_error,
    stepper_for,
    write_manifest,
)
from rigs import BadValue, LargeBranches, LargeGates, Rescale, Spike
from steadytrain import StepKind
from steadytrain.stability.precision import DTYPES, autocast

FP16 = "trainer.precision=fp16"
FIRST_LINEAR = {"asr_ctc": "subsampling.project", "dit": "embed"}


@pytest.fixture(params=[nullcontext, cuda_autocast], ids=["cpu list", "cuda list"])
def autocast_list(request):
    with request.param():
        yield


@pytest.fixture
def step(tones, autocast_list):
    """The verdict, gradient and optimizer state of the first step of a model that has a fault."""

    def take(recipe, rig, *overrides):
        # Dropout would draw other numbers in fp16 than in fp32.
        settings = ["doctor.enabled=false", *["model.dropout=0"] * (recipe == "asr_ctc")]
        built, model, micro_batches = build(recipe, tones, *settings, *overrides)
        rig.on_start(SimpleNamespace(model=model, config=built.config, step=1))
        stepper = stepper_for(built, model)
        verdict = stepper.step(micro_batches, 1)
        gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        state = stepper.optimizers.state_dict()
        return SimpleNamespace(**vars(verdict), gradient=gradient, optimizer=state)

    return take


def assert_fails(found):
    assert (found.kind, found.optimizer) == (StepKind.NON_FINITE, {})


def assert_is_cured(found, in_fp32):
    assert found.kind == in_fp32.kind == StepKind.HEALTHY
    assert found.loss == pytest.approx(in_fp32.loss, rel=0.01)
    assert relative_error(found.gradient, in_fp32.gradient) < 0.05


def test_fp32_residual(step, recipe):
    fault = recipe, LargeBranches()
    assert_fails(step(*fault, FP16, "stability.fp32_residual=false"))
    assert_is_cured(step(*fault, FP16), step(*fault))


def test_large_gates_need_fp32_residual_and_fp32_modulation(step):
    fault = "dit", LargeGates(), "stability=none"
    residual, modulation = "stability.fp32_residual=true", "stability.fp32_modulation=true"
    assert_fails(step(*fault, FP16, residual))
    assert_fails(step(*fault, FP16, modulation))
    assert_is_cured(step(*fault, FP16, residual, modulation), step(*fault))


def test_fp32_norm_saves_a_large_half_precision_stream(step, recipe):
    """The squares overflow, and the norms then give finite zeros, so the step does not look bad."""
    fault = recipe, Rescale(FIRST_LINEAR[recipe], 3000), "stability.fp32_residual=false"
    fault += tuple(PLAIN_DIT) * (recipe == "dit")  # the stem's gradients pass through no norm
    off, in_fp32 = step(*fault, FP16, "stability.fp32_norm=false"), step(*fault)
    assert relative_error(off.gradient, in_fp32.gradient) > 0.5
    assert_is_cured(step(*fault, FP16), in_fp32)


@pytest.mark.parametrize(
    "fault",
    [
        ("asr_ctc", Rescale("blocks.0.convolution.depthwise", 0)),
        ("dit", Rescale("blocks.0.attention.qkv", 0), "model.qk_norm=true"),
    ],
)
def test_fp32_norm_saves_a_branch_norm_that_divides_by_its_epsilon(step, fault):
    assert_fails(step(*fault, FP16, "stability.fp32_norm=false"))
    assert_is_cured(step(*fault, FP16), step(*fault))


def test_fp32_modules(step, recipe):
    module = FIRST_LINEAR[recipe]
    fault = recipe, Rescale(module, bias=70_000)
    assert_fails(step(*fault, FP16))
    assert_is_cured(step(*fault, FP16, f"stability.fp32_modules=[{module}]"), step(*fault))


def test_zero_infinity(cli, tones, other_tones, tmp_path):
    rows = read_rows(tones)[:12]
    rows[3]["text"] = "do " * 40
    data = [f"data.train={write_manifest(tmp_path / 'm.jsonl', rows)}", f"data.valid={other_tones}"]
    data.append("data.batch_seconds=20")  # so that every batch holds the bad utterance
    off = cli.train("asr_ctc", *data, "stability.zero_infinity=false", "stability.max_bad_steps=1")
    assert (off.status, off.summary["status"], off.summary["step"]) == (3, "failed", 1)
    assert "not finite for u3" in off.err
    assert "stability.zero_infinity=true" in off.err.splitlines()[-1]

    on = cli.train("asr_ctc", *data, "trainer.log_every=1")
    assert on.summary["skipped_steps"] == 0
    assert on.metrics[-1]["train/loss"] < on.metrics[0]["train/loss"]
    assert on.summary["zeroed_samples"] == on.metrics[-1]["train/zeroed_samples"] == 4
    assert on.err.count("left u3 out") == 1
    assert "zeroed_samples 4" in on.err


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_grad_clamp(step, recipe, precision):
    infinite = recipe, BadValue("blocks.1", float("inf"), backward=True)
    assert_fails(step(*infinite, f"trainer.precision={precision}"))
    cured = step(*infinite, f"trainer.precision={precision}", "stability.grad_clamp=0.1")
    assert cured.clamped["blocks.1"][1] == 1
    at_the_bound = BadValue("blocks.1", 0.1, backward=True)
    assert_is_cured(cured, step(recipe, at_the_bound, "stability.grad_clamp=0.1"))


def test_grad_clamp_warns_of_infinities_only_when_asked(cli):
    rig = hook("BadValue", module="blocks.1", value="inf", backward=True)
    run = cli.train("dit", *rig, "stability.grad_clamp=5")
    assert run.summary["clamped_values"] >= run.summary["clamped_infinities"] == 4
    assert "gradient values at 'blocks.1'" in run.err
    assert "infinite" not in run.err
    asked = cli.train("dit", *rig, "stability.grad_clamp=[-5,5,true]", steps=7)
    assert asked.err.count("infinite gradient values at 'blocks.1'") == 5


def test_clip_norm(step, recipe):
    """One huge, finite gradient fills AdamW's second moment, and the weights would stop moving."""
    fault = recipe, Spike(step=1), "optim=adamw"
    off, on = step(*fault, "stability.clip_norm=null"), step(*fault)
    moments = [found.optimizer["blocks.0.attention.out.bias"]["exp_avg_sq"] for found in (on, off)]
    assert moments[0].max() < 1 < 1e12 < moments[1].max()
    assert (on.clipped, off.clipped) == (True, False)


NAN_AT_STEP_2 = hook(
    "BadValue", module="blocks.1.attention", value="nan", backward=False, steps=[2]
)


def test_inf_check_names_the_first_producer(cli):
    named = "the output of 'blocks.1.attention' is the first to hold NaN"
    assert named not in cli.train("dit", *NAN_AT_STEP_2).err

    warned = cli.train("dit", *NAN_AT_STEP_2, "stability=debug")
    assert (warned.status, warned.summary["skipped_steps"]) == (0, 1)
    assert warned.err.count(named) == 1
    assert "tensor(" not in warned.err

    raised = cli.train("dit", *NAN_AT_STEP_2, "stability=strict", "stability.on_bad_step=skip")
    assert (raised.status, raised.summary["step"]) == (3, 2)
    assert named in raised.err


def test_inf_check_is_quiet_about_loss_scale_overflow(cli):
    run = cli.train("dit", FP16, "stability=strict", "trainer.loss_scale.initial=16000000")
    assert run.status == 0
    assert run.summary["loss_scale_overflows"] > 0
    assert run.summary["skipped_steps"] == 0
    assert "first to hold" not in run.err


def test_on_bad_step(cli):
    skipped = cli.train("dit", *NAN_AT_STEP_2)
    assert (skipped.status, skipped.summary["skipped_steps"]) == (0, 1)
    raised = cli.train("dit", *NAN_AT_STEP_2, "stability.on_bad_step=raise")
    assert (raised.status, raised.summary["step"]) == (3, 2)
    assert "Traceback" not in raised.err


def test_max_bad_steps_counts_steps_in_a_row_and_leaves_a_good_checkpoint(cli):
    fault = hook("BadValue", module="blocks.0", value="nan", backward=False, steps="[2,3,5,6,7]")
    assert cli.train("dit", *fault, "stability.max_bad_steps=4", steps=9).status == 0
    stopped = cli.train("dit", *fault, "stability.max_bad_steps=3", steps=9, into="stopped")
    assert (stopped.status, stopped.summary["step"]) == (3, 7)
    assert all(tensor.isfinite().all() for tensor in stopped.state.values())
    assert cli.train("dit", steps=9, into="stopped").summary["status"] == "finished"


def test_flags_leave_a_healthy_fp32_run_unchanged(cli, recipe):
    everything = [
        "stability=strict",
        "stability.grad_clamp=1000",
        "stability.fp32_modules=[blocks.*]",
    ]
    plain = cli.train(recipe, "stability=none", steps=8)
    assert_same(cli.train(recipe, steps=8).weights, plain.weights)
    guarded = cli.train(recipe, *everything, steps=8)
    torch.testing.assert_close(guarded.weights, plain.weights, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_flags_set_the_dtypes_seen_at_run_time(recipe, tones, precision, autocast_list):
    built, model, (batch,) = build(recipe, tones)
    half, seen = DTYPES[precision], {}
    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, __, out, name=name: seen.update({name: out}))
    exact = built.losses(model.eval(), batch).values.detach()

    for flag, dtype in [(True, torch.float32), (False, half)]:  # flipped on a built model
        built.config.stability.fp32_residual = built.config.stability.fp32_modulation = flag
        with autocast(torch.device("cpu"), precision):
            losses = built.losses(model, batch).values.detach()
        assert 0 < relative_error(losses, exact) < 0.05
        assert seen["blocks.0.attention"].dtype == half
        assert seen["blocks.0.attention_add"].dtype == seen["blocks.1"].dtype == dtype
        if recipe == "dit":
            assert seen["timestep"].dtype == dtype
            assert (
                seen["blocks.0.modulation"][0].dtype == seen["output.modulation"][0].dtype == dtype
            )
