"""Optimizers, the schedule and the EMA."""

from functools import partial

import pytest
import torch
from torch import nn

import steadytrain
from helpers import CPU, PLAIN_DIT, assert_same, build, relative_error
from steadytrain import Config
from steadytrain.distributed.parallel_model import ParallelModel, wrap_blocks
from steadytrain.optim.muon import Muon
from steadytrain.optim.optimizers import MuonConfig
from steadytrain.optim.update import Ema
from steadytrain.schema import ScheduleConfig
from steadytrain.training.progress import lr_factor


def test_muon_agrees_with_torchs_to_its_bf16_rounding():
    start = [torch.randn(shape) for shape in [(16, 48), (16, 48), (48, 16)]]
    ours, theirs = ([nn.Parameter(matrix.clone()) for matrix in start] for _ in range(2))
    optimizers = [
        Muon(ours, lr=0.1, momentum=0.9, weight_decay=0.1),
        torch.optim.Muon(theirs, 0.1, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, mine, other in zip(start, ours, theirs, strict=True):
        assert relative_error(mine.detach() - first, other.detach() - first) < 0.03


def test_muon_takes_the_blocks_linear_layers_and_adamw_all_the_rest(recipe, tones):
    built, model, _ = build(recipe, tones, "optim=muon", *PLAIN_DIT * (recipe == "dit"))
    names = {parameter: name for name, parameter in model.named_parameters()}
    muon, adamw = (
        [names[p] for group in optimizer.param_groups for p in group["params"]]
        for optimizer in built.config.optim.build(model)
    )
    assert sorted(muon + adamw) == sorted(names.values())
    assert "blocks.0.attention.qkv.weight" in muon
    assert all(name.startswith("blocks.") and name.endswith(".weight") for name in muon)
    assert not any("depthwise" in name or "norm" in name for name in muon)


@pytest.mark.parametrize(("decay", "at_a_quarter"), [("cosine", 0.85355), ("linear", 0.75)])
def test_schedule(decay, at_a_quarter):
    factor = partial(lr_factor, ScheduleConfig(decay=decay), warmup=0.2)
    expected = [0, 0.5, 1, at_a_quarter, 0, 0]
    assert [factor(done) for done in (0, 0.1, 0.2, 0.4, 1, 1.1)] == pytest.approx(
        expected, abs=1e-5
    )
    assert lr_factor(ScheduleConfig(decay=decay, final=0.1), 1, 0.05) == pytest.approx(0.1)


def test_ema_of_bf16_weights_is_fp32_and_keeps_moving():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    ema = Ema(0.9999, model)
    ema.load_state_dict(ema.state_dict() | {"updates": 10**6})
    nn.init.constant_(model.weight, 2)
    for _ in range(100):
        ema.update()
    assert ema.state_dict()["average"]["weight"].item() == pytest.approx(2 - 0.9999**100, abs=1e-4)


def test_ema_warms_up_and_gives_the_weights_back():
    model = nn.Linear(1, 1, bias=False)
    ema = Ema(0.9999, model)
    for value in range(1, 51):
        nn.init.constant_(model.weight, value)
        ema.update()
    config = Config(recipe={"name": "r", "_target_": "r.R"}, trainer={"max_steps": 1})
    with ParallelModel(model, config.trainer, config.stability, CPU).gathered(ema.average):
        assert 40 < model.weight.item() < 50
    assert_same(model.weight.data, torch.tensor([[50.0]]))


def test_muon_and_activation_checkpointing_take_the_blocks_of_a_layout():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4) for name in ("encoder", "head")})
    with pytest.raises(steadytrain.InputError, match="ModelLayout"):
        MuonConfig().build(model)
    model.layout = steadytrain.ModelLayout(blocks=["encoder"])
    muon, _ = MuonConfig().build(model)
    assert [id(p) for p in muon.param_groups[0]["params"]] == [id(model.encoder.weight)]
    wrap_blocks(model, steadytrain.Stability(), compiled=False, recomputed=True)
    assert ["forward" in vars(part) for part in model.values()] == [True, False]
