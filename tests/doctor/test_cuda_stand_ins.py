"""The doctor where CUDA differs from a CPU. tests/test_gpu.py has the same on a real GPU."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import steadytrain
from cuda_stand_ins import EfficientAttention, cuda_autocast, device_thread
from fault_answers import ANSWERS, WIDENED_BY_CUDAS_AUTOCAST
from faults import BAD_ROW, FAULTS, Apply, Around, mean_square, rows
from helpers import hook
from steadytrain.doctor.diagnosis import Diagnosis
from steadytrain.doctor.replay.case import Case
from steadytrain.doctor.replay.preservation import RandomTape
from steadytrain.stability.kernels import tf32


def test_the_stand_in_has_cudas_lists_and_leaves_the_cpus():
    def sizes():
        x = torch.ones(2, 4, dtype=torch.float16)
        with torch.autocast("cpu", torch.float16):
            widened = x.pow(2), x.sum(), x.softmax(-1), functional.layer_norm(x, (4,))
            others = functional.max_pool3d(x[None, None], 1), x.float() @ x.T
            return [result.dtype.itemsize for result in (*widened, *others)]

    with cuda_autocast():
        assert sizes() == [4, 4, 4, 4, 2, 2]
    assert sizes() == [2, 2, 2, 2, 4, 2]


@pytest.mark.parametrize("name", FAULTS)
def test_the_twenty_faults_under_cudas_autocast(name):
    fault, (cause, _, cure) = FAULTS[name](), ANSWERS[name]
    if name in WIDENED_BY_CUDAS_AUTOCAST:
        fault.module, fault.op, fault.has_bad_row, cause, cure = None, None, False, None, []
    step = fault.model, fault.loss_fn, fault.batch, fault.precision
    with cuda_autocast():
        report = steadytrain.diagnose(*step, loss_scale=fault.loss_scale)
    origin = report.to_dict()["origin"] or {}
    assert (report.cause, report.cure) == (cause, cure), report
    assert (origin.get("module"), origin.get("op")) == (fault.module, fault.op)
    assert report.samples == ([BAD_ROW] if fault.has_bad_row else [])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("recipe", ["asr_ctc", "speech_dit"])
def test_a_nan_is_traced_through_attention_that_needs_aligned_masks(cli, recipe, precision):
    spoils = hook("Rescale", module="blocks.0.attention.qkv", factor="nan")
    with EfficientAttention().installed() as kernel:
        run = cli.train(recipe, f"trainer.precision={precision}", *spoils, steps=1)
    (path,) = run.dir.glob("incidents/*/report.json")
    assert kernel.calls
    assert json.loads(path.read_text())["origin"]["module"] == "blocks.0.attention.qkv"


def attending(dropout):
    def attend(x):
        heads = 4 * x.unflatten(-1, (2, -1)).transpose(1, 2)
        mask = torch.arange(5) < 4
        mixed = functional.scaled_dot_product_attention(
            heads, heads, heads, mask[None, None, None], dropout
        )
        return mixed.transpose(1, 2).flatten(2)

    return Around(Apply(attend))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_dropout_inside_fused_attention_is_no_fault(precision, monkeypatch):
    step = attending(dropout=0.3), mean_square, rows(), precision
    with EfficientAttention().installed():
        assert steadytrain.diagnose(*step).cause is None
        monkeypatch.setattr(RandomTape, "_attention_arguments", lambda self, func, args: args)
        assert steadytrain.diagnose(*step).cause == "precision_loss"


def test_reentrant_checkpointing_is_replayed_off_the_device_thread(monkeypatch):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Linear(16, 16, bias=False)
            root = Apply(lambda x: (x * 0).sqrt() + x)
            self.blocks = nn.ModuleList([Around(nn.Tanh()), Around(root), Around(nn.Tanh())])

        def forward(self, x):
            x = self.embed(x)
            for block in self.blocks:
                x = checkpoint(block, x.tanh().tanh(), use_reentrant=True)
            return x

    def diagnose():
        with device_thread():
            case = Case(Stack(), mean_square, [rows()], "fp32")
            return Diagnosis(case, 20).report_failure().origin

    def blamed():
        with ThreadPoolExecutor() as pool:  # it numbers autograd's nodes from 0, as a new process
            origin = pool.submit(diagnose).result()
        return origin.module, origin.op

    assert blamed() == ("blocks.1.part", "sqrt")
    monkeypatch.setattr(torch.autograd, "set_multithreading_enabled", lambda _: nullcontext())
    assert blamed() != ("blocks.1.part", "sqrt")


def test_the_fp32_reference_turns_tf32_off_and_back_on():
    switches, allowed = (torch.backends.cudnn.conv, torch.backends.cuda.matmul), {}

    def loss_fn(model, batch):
        allowed[torch.is_autocast_enabled("cpu")] = [s.fp32_precision == "tf32" for s in switches]
        return mean_square(model, batch)

    with tf32(allowed=True):
        steadytrain.diagnose(Around(nn.Tanh()), loss_fn, rows(), "bf16")
        assert [switch.fp32_precision for switch in switches] == ["tf32"] * 2
    assert allowed == {True: [True, True], False: [False, False]}
