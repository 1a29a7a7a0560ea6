"""The hook flags on models that are not ours."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from steadytrain import Guards, InputError, Stability, clamp_grad
from steadytrain._util.tensors import map_tensors, tensors_in
from steadytrain.stability.layout import find_blocks, select_modules

INF, NAN = float("inf"), float("nan")


@dataclass(frozen=True)
class Output:
    hidden: dict


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))


def clamped(gradient, *arguments, dtype=torch.float32):
    x = torch.zeros(len(gradient), dtype=dtype, requires_grad=True)
    clamp_grad(x, *arguments).backward(torch.tensor(gradient, dtype=dtype))
    return x.grad.tolist()


def test_clamp_grad():
    assert clamped([-9, 2, INF], 5) == [-5, 2, 5]
    assert clamped([-9, 2, 9], [-1, 5]) == [-1, 2, 5]
    assert clamped([8, 800], 5, 100) == [8, 500]
    assert clamped([INF, 1], 10, 65536, dtype=torch.float16) == [65504, 1]
    assert str(clamped([NAN], 5)) == "[nan]"
    with pytest.warns(RuntimeWarning, match="infinite"):
        assert clamped([-INF], [-1, 5, True]) == [-1]


def test_the_clamp_acts_during_backward_entering_and_leaving():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False), nn.ReLU(True))
    nn.init.ones_(model[0].weight)
    nn.init.constant_(model[1].weight, 1000)
    guards = Guards(model, Stability(grad_clamp=2, grad_clamp_modules=["1"]))
    (50 * model(torch.ones(1, 1, 1))).sum().backward()
    assert model[1].weight.grad.item() == 2  # entering: 50
    assert model[0].weight.grad.item() == 2  # leaving: 2,000
    assert guards.clamp_counts()["1"].tolist() == [2, 0]


def test_default_clamp_modules_are_the_blocks_and_the_output():
    layer = nn.TransformerEncoderLayer(4, 1, 4, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    assert list(find_blocks(model)) == ["layers.0", "layers.1"]
    assert list(select_modules(model, ["layers"], "f")) == ["layers.0", "layers.1"]
    assert list(select_modules(model, ["layers.*"], "f")) == ["layers.0", "layers.1"]
    assert list(select_modules(model, ["*.norm1"], "f")) == ["layers.0.norm1", "layers.1.norm1"]
    with pytest.raises(InputError, match=r"Did you mean 'layers\.1\.norm1'"):
        Guards(model, Stability(fp32_modules=["layer.1.norm1"]))


def test_fp32_modules_follows_the_flags_and_leaves_no_trace():
    model, flags, x = mlp(), Stability(), torch.ones(1, 4)
    nn.init.constant_(model[2].bias, 1e5)
    guards, names = Guards(model, flags), list(model.state_dict())
    with torch.autocast("cpu", torch.float16):
        assert model(x).isinf().all()
        flags.fp32_modules = ["2"]
        guards.begin_step()
        assert model(x).dtype == torch.float32
        assert model(x).isfinite().all()
        assert list(model.state_dict()) == names
        with pytest.raises(RuntimeError):
            model[2](torch.ones(1, 3))
        assert torch.is_autocast_enabled("cpu")
        guards.remove()
        assert model(x).isinf().all()


def test_tensors_are_found_and_replaced_in_nested_containers():
    x, pair = torch.ones(1), namedtuple("Pair", "first second")
    value = Output({"list": [pair(x, x), "text"]})
    doubled = map_tensors(lambda tensor: 2 * tensor, value)
    assert [tensor.item() for tensor in tensors_in(doubled)] == [2, 2]
    assert doubled.hidden["list"][0].first is doubled.hidden["list"][0].second
    assert value.hidden["list"][0].first is x


def first_producer(model, x=1.0):
    guards = Guards(model, Stability(inf_check="warn"))
    loss = tensors_in(model(torch.full((2, 4), x)))[0].sum()
    loss.backward()
    return guards.first_producer(bool(loss.isfinite()))


def test_inf_check_names_a_forward_producer_inside_containers():
    model = nn.Sequential(mlp(), Apply(lambda x: Output({"a": [x / 0]})), Apply(lambda x: x))
    assert "the output of '1' is the first" in first_producer(model)


def test_inf_check_names_a_backward_producer():
    model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: (0 * x).sqrt()), nn.Linear(4, 4))
    assert "the gradient from '1' to '0' is the first to hold NaN" in first_producer(model)


def test_inf_check_names_a_parameter_or_the_input():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient + INF)
    assert "parameter '0.weight'" in first_producer(model)
    assert "the model's input" in first_producer(mlp(), x=NAN)


def test_inf_check_does_not_blame_a_mask():
    mask = Apply(lambda x: x.masked_fill(torch.tensor([True, False, False, False]), -INF))
    healthy = [nn.Linear(4, 4), mask, nn.Softmax(-1)]
    assert first_producer(nn.Sequential(*healthy)) is None
    assert "'3'" in first_producer(nn.Sequential(*healthy, Apply(lambda x: x / 0)))


def test_inf_check_sees_a_frozen_encoder_under_no_grad_and_keeps_one_record_of_it():
    model = nn.ModuleDict({"encoder": nn.Sequential(mlp(), Apply(torch.log)), "head": mlp()})
    guards = Guards(model, Stability(inf_check="warn"))
    with torch.no_grad():
        features = model["encoder"](torch.ones(2, 4))
        records = len(guards._inf_check._values)
        model["encoder"](torch.ones(2, 4))
    assert len(guards._inf_check._values) == records
    assert not model["head"](features).sum().isfinite()
    assert "the output of 'encoder.1' is the first" in guards.first_producer(loss_is_finite=False)
