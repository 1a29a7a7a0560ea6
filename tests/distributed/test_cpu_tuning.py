"""Linear layers as convolutions and on padded rows, whatever this machine's CPU."""

import os
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from helpers import assert_same, hook, relative_error
from steadytrain import diagnose
from steadytrain.distributed import cpu
from steadytrain.nn.layers import Linear, SelfAttention
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import unfused


def operations(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return {event.key for event in profile.key_averages()}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("make", [lambda: torch.randn(64, 49, 24), lambda: torch.randn(24, 3001).T])
def test_it_gives_a_linear_layers_outputs_and_gradients(bias, make):
    layer, x = cpu._Convolves(24, 40, bias), make().requires_grad_()
    assert "aten::conv2d" in operations(lambda: layer(x))
    results = []
    for y in (layer(x), nn.Linear.forward(layer, x)):
        assert y.is_contiguous()
        results.append(
            [y.detach(), *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])]
        )
    assert all(relative_error(*pair) < 1e-5 for pair in zip(*results, strict=True))


@pytest.mark.parametrize(("bias", "frozen"), [(True, ""), (False, ""), (True, "weight")])
def test_compiled_it_gives_the_same_for_any_number_of_rows(bias, frozen):
    torch.compiler.reset()
    layer = cpu._Convolves(24, 40, bias)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name != frozen)
    compiled = torch.compile(layer.forward, backend="aot_eager", fullgraph=True)
    for count in (64, 50, 70):
        x = torch.randn(count, 49, 24, requires_grad=True)
        trained = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
        results = [
            [y.detach(), *torch.autograd.grad(y.square().sum(), trained)]
            for y in (compiled(x), nn.Linear.forward(layer, x))
        ]
        assert all(relative_error(*pair) < 1e-5 for pair in zip(*results, strict=True))
    assert "steadytrain::gradients" in operations(lambda: compiled(x).sum().backward())


def test_few_rows_half_precision_and_evaluation_keep_the_matmul():
    layer, x = cpu._Convolves(8, 8), torch.randn(4000, 8)
    assert "aten::conv2d" not in operations(lambda: layer(x[:100]))
    with torch.autocast("cpu", torch.bfloat16):
        assert "aten::conv2d" not in operations(lambda: layer(x))
    assert "aten::conv2d" not in operations(lambda: layer.eval()(x))


def test_the_doctor_names_the_matmul():
    layer = cpu._Convolves(8, 8)
    nn.init.constant_(layer.weight, 1e38)
    report = diagnose(layer, lambda model, x: model(x).sum(), torch.ones(4000, 8), precision="fp32")
    origin = report.to_dict()["origin"]
    assert origin["op"] == "addmm"
    assert origin["source"].startswith("test_cpu_tuning.py")


def test_a_run_that_convolves_resumes_bit_for_bit(cli, monkeypatch):
    monkeypatch.setattr(cpu, "_convolves_faster", lambda: True)
    large = ["data.batch_size=64", "data.image_size=16", "checkpoint.every_steps=2"]
    whole = cli.train("dit", *large)
    assert "aten::conv2d" in operations(lambda: cli.train("dit", *large, steps=1))
    cli.train("dit", *large, *hook("Crash", step=3), into="broken")
    resumed = cli.train("dit", *large, into="broken")
    assert "Resuming after step 2" in resumed.err
    assert_same(resumed.state, whole.state)


def test_data_of_many_lengths_gets_small_caches_and_no_convolutions(cli, monkeypatch):
    monkeypatch.setattr(cpu, "_convolves_faster", lambda: True)
    monkeypatch.setattr(cpu, "_FEWEST_ROWS", 1)
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    assert "aten::conv2d" not in operations(lambda: cli.train("speech_dit", steps=1))
    assert os.environ["LRU_CACHE_CAPACITY"] == "16"


def matmul_shapes(work):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        work()
    matmuls = (event for event in profile.events() if event.name in ("aten::mm", "aten::addmm"))
    return {str(event.input_shapes) for event in matmuls}


@pytest.mark.parametrize("shape", [(3, 37, 24), (2, 32, 24), (24,), (0, 5, 24)])
def test_padded_rows_give_the_same_outputs_and_gradients(shape):
    layer, x = Linear(24, 40), torch.randn(shape, requires_grad=True)
    layer.__class__ = cpu._PadsRows
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        outputs = layer(x), nn.Linear.forward(layer, x)
    padded, plain = (
        (y, *torch.autograd.grad(y, [x, *layer.parameters()], outputs[1].detach())) for y in outputs
    )
    torch.testing.assert_close(padded, plain, rtol=2e-2, atol=2e-2)


def test_padded_rows_leave_few_shapes_and_only_in_bf16_training():
    layer = Linear(8, 16)

    def shapes(dtype=torch.bfloat16):
        with torch.autocast("cpu", dtype):
            return len(matmul_shapes(lambda: [layer(torch.ones(3, n, 8)) for n in range(30, 40)]))

    assert shapes() == 10
    layer.__class__ = cpu._PadsRows
    assert shapes() == 1
    assert shapes(torch.float16) == 10
    with unfused():
        assert shapes() == 10


@pytest.mark.parametrize("recipe", ["asr_ctc", "speech_dit"])
def test_a_run_that_pads_rows_resumes_bit_for_bit(cli, monkeypatch, recipe):
    monkeypatch.setattr(cpu, "_builds_matmul_kernels", lambda *_: True)
    padded = Mock(wraps=cpu._PadsRows.forward)
    monkeypatch.setattr(cpu._PadsRows, "forward", lambda *arguments: padded(*arguments))
    settings = ["trainer.precision=bf16", "checkpoint.every_steps=2"]
    whole = cli.train(recipe, *settings)
    assert padded.called
    cli.train(recipe, *settings, *hook("Crash", step=3), into="broken")
    assert_same(cli.train(recipe, *settings, into="broken").state, whole.state)


def test_tuning_changes_only_the_rounding_and_no_subclass(monkeypatch):
    class Mine(Linear):
        pass

    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    model = nn.Sequential(SelfAttention(16, 2, Stability()), Mine(16, 4))
    x, names = torch.randn(2, 49, 16), list(model.state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        plain = model(x)
        cpu.tune_layers(model, "bf16", has_varying_shapes=True)
        tuned = model(x)
    assert isinstance(model[0], SelfAttention) and type(model[0]) is not SelfAttention
    assert type(model[1]) is Mine and list(model.state_dict()) == names
    assert tuned.dtype == torch.bfloat16 and relative_error(tuned, plain.float()) < 2e-2
