"""A NaN that is a kernel's own: another attention backend cures it, or compilation off."""

import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import steadytrain
from cuda_stand_ins import EfficientAttention
from faults import Apply, Around, mean_square, rows
from helpers import assert_same
from steadytrain import Stability, StepGuard

MATH, EAGER = ["stability.attention_backend=math"], ["stability.disable_compile=true"]


def attend(x):
    return functional.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None])[:, 0]


def is_finite(model, batch):
    model.zero_grad()
    mean_square(model, batch).backward()
    return all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_faulty_attention_kernel_is_named_and_cured(phase, precision):
    model, batch = Around(Apply(attend)), rows()
    with EfficientAttention(spoils=phase).installed():
        report = steadytrain.diagnose(model, mean_square, batch, precision, more_batches=[rows()])
        assert (report.cause, report.cure, report.samples) == ("kernel_fault", MATH, []), report
        assert (report.origin.phase, report.origin.module) == (phase, "part")
        assert "finite for 1 of 1 other" in report.proof
        assert not is_finite(model, batch)
        guards = steadytrain.stabilize(model, report.cure)
        assert is_finite(model, batch)
        assert torch.backends.cuda.mem_efficient_sdp_enabled()
        guards.remove()
        assert not is_finite(model, batch)


def test_a_kernels_finite_garbage_is_cured_where_it_overflows_later():
    class Garbage(EfficientAttention):
        def _result(self, phase, tensor, dtype):
            return tensor * 1e30

    with Garbage().installed():
        report = steadytrain.diagnose(Around(Apply(attend)), mean_square, rows())
    assert (report.cause, report.cure) == ("kernel_fault", MATH), report


def test_a_fault_that_every_backend_has_is_not_the_kernels():
    model = Around(Apply(lambda x: attend(x * 1e20)))
    report = steadytrain.diagnose(model, mean_square, rows())
    assert (report.cause, report.cure) == ("overflow", []), report


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_backend_holds_when_a_part_is_recomputed(reentrant):
    part = Apply(
        lambda x, inner: checkpoint(inner, x, use_reentrant=reentrant), inner=Apply(attend)
    )
    model = Around(part)
    steadytrain.stabilize(model, MATH)
    with EfficientAttention(spoils="backward").installed() as kernel:
        assert (is_finite(model, rows()), kernel.calls) == (True, 0)


def test_a_run_heals_its_attention_and_keeps_the_cure(cli, recipe):
    with EfficientAttention(spoils="backward").installed():
        dies = cli.train(recipe, "stability.max_bad_steps=1")
        assert (dies.status, MATH[0] in dies.err.splitlines()[-1]) == (3, True)
        assert json.loads(cli("diagnose", dies.dir, "--json").out)["cure"] == MATH
        healed = cli.train(recipe, "stability.heal=true", into="healed")
        assert healed.summary["healed"] == [{"step": 1, "cure": MATH}]
        assert_same(healed.weights, cli.train(recipe, *MATH).weights)
        assert cli.train(recipe, steps=6, into="healed").summary["skipped_steps"] == 0


def miscompile(graph, inputs):
    """A backend whose floating results are NaN."""

    def run(*args):
        return [
            y * math.nan if torch.is_tensor(y) and y.is_floating_point() else y
            for y in graph(*args)
        ]

    return run


@pytest.fixture(autouse=True)
def _no_compiled_code():
    yield
    torch.compiler.reset()


def compiled(how):
    model, options = Around(Around(nn.Tanh())), {"backend": miscompile, "fullgraph": True}
    if how == "whole":
        return torch.compile(model, **options)
    if how == "in place":
        model.part.compile(**options)
    elif how == "part":
        model.part = torch.compile(model.part, **options)
    else:
        model.part.forward = torch.compile(model.part.forward, **options)
    return model


HOWS = ["whole", "in place", "part", "forward"]


@pytest.mark.parametrize("how", HOWS)
def test_a_miscompiled_model_is_diagnosed_and_cured(how):
    model, batch = compiled(how), rows()
    report = steadytrain.diagnose(model, mean_square, batch, "bf16")
    assert (report.cause, report.cure) == ("kernel_fault", []), report
    assert "Remove torch.compile" in report.advice and str(EAGER) in report.advice
    assert not is_finite(model, batch)
    guards = steadytrain.stabilize(model, EAGER)
    assert is_finite(model, batch)
    assert steadytrain.diagnose(model, mean_square, batch).cause is None
    guards.remove()
    assert not is_finite(model, batch)


@pytest.mark.parametrize("how", HOWS)
def test_the_guard_heals_a_miscompiled_model(how):
    model = compiled(how)
    guard = StepGuard(model, torch.optim.SGD(model.parameters(), 0.1))
    assert [guard.step(mean_square, rows()).cure for _ in range(2)] == [EAGER] * 2
    guard.stability.heal = True
    verdicts = [guard.step(mean_square, rows()) for _ in range(2)]
    assert [(verdict.updated, verdict.healed) for verdict in verdicts] == [
        (True, EAGER),
        (True, []),
    ]


def test_a_fault_that_does_not_recur_is_not_the_compilers():
    factors, model = iter([math.nan]), torch.compile(Around(nn.Tanh()), backend="eager")
    guard = StepGuard(
        model, torch.optim.SGD(model.parameters(), 0.1), stability=Stability(heal=True)
    )
    verdict = guard.step(lambda *step: mean_square(*step) * next(factors, 1.0), rows())
    assert (verdict.report.cause, verdict.healed) == ("not_reproduced", [])


def test_a_miscompiled_run_is_healed_and_its_incident_replays(cli):
    settings = ["model.depth=1", "trainer.compile=true", "trainer.activation_checkpointing=true"]
    with torch.compiler.set_stance(force_backend=miscompile):
        healed = cli.train("dit", *settings, "stability.heal=true")
        assert healed.summary["healed"] == [{"step": 1, "cure": EAGER}], healed.err
        assert json.loads(cli("diagnose", healed.dir, "--json").out)["cure"] == EAGER
        assert_same(healed.weights, cli.train("dit", *settings, *EAGER).weights)
    assert_same(healed.weights, cli.train("dit", "model.depth=1").weights)
