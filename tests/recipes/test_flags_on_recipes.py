"""Each flag on the real recipes: the fault with the flag off, and training with it on."""

import pytest
import torch

from helpers import assert_same, build, hook, read_rows, relative_error, write_manifest
from steadytrain.stability.precision import DTYPES, autocast

FP16 = "trainer.precision=fp16"
STEPS = 60
# A model that ignores its input stays above these losses.
IGNORANT = {"asr_ctc": 1.5, "dit": 1.5}
FIRST_LINEAR = {"asr_ctc": "subsampling.project", "dit": "embed"}


def assert_dies(run):
    assert run.status == 3, run.err
    assert run.summary["status"] == "failed"
    assert run.summary["skipped_steps"] == run.summary["step"] == 10


def assert_learns(run, recipe):
    assert run.status == 0, run.err
    assert run.summary["skipped_steps"] == 0
    assert run.summary["metrics"]["valid/loss"] < 0.8 * IGNORANT[recipe]


def assert_stalls(run, recipe):
    assert run.status == 0, run.err
    assert run.summary["metrics"]["valid/loss"] > IGNORANT[recipe]


def test_fp32_residual(cli, recipe):
    fault = [FP16, *hook("LargeBranches")]
    assert_dies(cli.train(recipe, *fault, "stability.fp32_residual=false", steps=STEPS))
    assert_learns(cli.train(recipe, *fault, steps=STEPS), recipe)


def test_large_gates_need_fp32_residual_and_fp32_modulation(cli):
    fault = [FP16, *hook("LargeGates"), "stability=none"]
    residual, modulation = "stability.fp32_residual=true", "stability.fp32_modulation=true"
    assert_dies(cli.train("dit", *fault, residual, steps=STEPS))
    assert_dies(cli.train("dit", *fault, modulation, steps=STEPS))
    assert_learns(cli.train("dit", *fault, residual, modulation, steps=STEPS), "dit")


@pytest.mark.parametrize(("recipe", "symptom"), [("asr_ctc", "dies"), ("dit", "stalls")])
def test_fp32_norm_saves_a_large_half_precision_stream(cli, recipe, symptom):
    """The squares overflow. In the DiT the norms then give finite zeros, so no step looks bad."""
    rig = hook("Rescale", module=FIRST_LINEAR[recipe], factor=3000)
    fault = [FP16, *rig, "stability.fp32_residual=false"]
    off = cli.train(recipe, *fault, "stability.fp32_norm=false", steps=2 * STEPS)
    assert_dies(off) if symptom == "dies" else assert_stalls(off, recipe)
    assert_learns(cli.train(recipe, *fault, steps=2 * STEPS), recipe)


@pytest.mark.parametrize(
    ("recipe", "fault"),
    [
        ("asr_ctc", hook("Rescale", module="blocks.0.convolution.depthwise", factor=0)),
        (
            "dit",
            ["model.qk_norm=true", *hook("Rescale", module="blocks.0.attention.qkv", factor=0)],
        ),
    ],
)
def test_fp32_norm_saves_a_branch_norm_that_divides_by_its_epsilon(cli, recipe, fault):
    assert_dies(cli.train(recipe, FP16, *fault, "stability.fp32_norm=false", steps=STEPS))
    assert_learns(cli.train(recipe, FP16, *fault, steps=STEPS), recipe)


def test_fp32_modules(cli, recipe):
    module = FIRST_LINEAR[recipe]
    fault = [FP16, *hook("Rescale", module=module, bias=70_000)]
    assert_dies(cli.train(recipe, *fault, steps=STEPS))
    cured = cli.train(recipe, *fault, f"stability.fp32_modules=[{module}]", steps=STEPS)
    assert_learns(cured, recipe)


def test_zero_infinity(cli, tones, tmp_path):
    rows = read_rows(tones)[:12]
    rows[3]["text"] = "do " * 40
    data = [f"data.train={write_manifest(tmp_path / 'm.jsonl', rows)}", f"data.valid={tones}"]
    data.append("data.batch_seconds=20")  # so that every batch holds the bad utterance
    off = cli.train("asr_ctc", *data, "stability.zero_infinity=false", steps=STEPS)
    assert_dies(off)
    assert "not finite for u3" in off.err
    assert "stability.zero_infinity=true" in off.err.splitlines()[-1]

    on = cli.train("asr_ctc", *data, steps=STEPS)
    assert_learns(on, "asr_ctc")
    assert on.summary["zeroed_samples"] == on.metrics[-1]["train/zeroed_samples"] == STEPS
    assert on.err.count("left u3 out") == 1
    assert f"zeroed_samples {STEPS}" in on.err


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_grad_clamp(cli, recipe, precision):
    rig = hook("BadValue", module="blocks.1", value="inf", backward=True)
    fault = [f"trainer.precision={precision}", *rig]
    assert_dies(cli.train(recipe, *fault, steps=STEPS))
    cured = cli.train(recipe, *fault, "stability.grad_clamp=[-0.1,0.1,true]", steps=STEPS)
    assert_learns(cured, recipe)
    assert cured.summary["clamped_infinities"] == STEPS
    assert cured.err.count("infinite gradient values at 'blocks.1'") == 5


def test_grad_clamp_warns_of_infinities_only_when_asked(cli):
    rig = hook("BadValue", module="blocks.1", value="inf", backward=True)
    run = cli.train("dit", *rig, "stability.grad_clamp=5")
    assert run.summary["clamped_values"] >= run.summary["clamped_infinities"] == 4
    assert "gradient values at 'blocks.1'" in run.err
    assert "infinite" not in run.err


def test_clip_norm(cli, recipe):
    """One huge, finite gradient fills AdamW's second moment, and the weights stop moving."""
    rig = hook("Spike", step=4)
    fault = ["optim=adamw", "optim.lr=1e-2", *rig]
    off = cli.train(recipe, *fault, "stability.clip_norm=null", steps=2 * STEPS)
    cured = cli.train(recipe, *fault, steps=2 * STEPS)
    assert_learns(cured, recipe)
    assert off.summary["metrics"]["valid/loss"] > 1.3 * cured.summary["metrics"]["valid/loss"]
    assert cured.summary["clipped_steps"] >= 1


NAN_AT_STEP_2 = hook(
    "BadValue", module="blocks.1.attention", value="nan", backward=False, steps=[2]
)


def test_inf_check_names_the_first_producer(cli, recipe):
    named = "the output of 'blocks.1.attention' is the first to hold NaN"
    assert named not in cli.train(recipe, *NAN_AT_STEP_2).err

    warned = cli.train(recipe, *NAN_AT_STEP_2, "stability=debug")
    assert (warned.status, warned.summary["skipped_steps"]) == (0, 1)
    assert warned.err.count(named) == 1
    assert "tensor(" not in warned.err

    raised = cli.train(recipe, *NAN_AT_STEP_2, "stability=strict", "stability.on_bad_step=skip")
    assert (raised.status, raised.summary["step"]) == (3, 2)
    assert named in raised.err


def test_inf_check_is_quiet_about_loss_scale_overflow(cli, recipe):
    run = cli.train(recipe, FP16, "stability=strict", "trainer.loss_scale.initial=16000000")
    assert run.status == 0
    assert run.summary["loss_scale_overflows"] > 0
    assert run.summary["skipped_steps"] == 0
    assert "first to hold" not in run.err


def test_on_bad_step(cli, recipe):
    skipped = cli.train(recipe, *NAN_AT_STEP_2, steps=STEPS)
    assert skipped.summary["skipped_steps"] == 1
    assert skipped.summary["metrics"]["valid/loss"] < 0.8 * IGNORANT[recipe]
    raised = cli.train(recipe, *NAN_AT_STEP_2, "stability.on_bad_step=raise")
    assert (raised.status, raised.summary["step"]) == (3, 2)
    assert "Traceback" not in raised.err


def test_max_bad_steps_counts_steps_in_a_row_and_leaves_a_good_checkpoint(cli, recipe):
    fault = hook("BadValue", module="blocks.0", value="nan", backward=False, steps="[2,3,5,6,7]")
    assert cli.train(recipe, *fault, "stability.max_bad_steps=4", steps=9).status == 0
    stopped = cli.train(recipe, *fault, "stability.max_bad_steps=3", steps=9, into="stopped")
    assert (stopped.status, stopped.summary["step"]) == (3, 7)
    assert all(tensor.isfinite().all() for tensor in stopped.state.values())
    assert cli.train(recipe, steps=9, into="stopped").summary["status"] == "finished"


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
def test_flags_set_the_dtypes_seen_at_run_time(recipe, tones, precision):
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
