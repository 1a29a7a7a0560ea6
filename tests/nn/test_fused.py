"""The fused steps of our blocks give what the plain operations give, in fewer launches."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import steadytrain
from helpers import relative_error
from launches import Launches
from steadytrain import Stability
from steadytrain.nn import DiTBlock, GroupNorm, RMSNorm, length_mask, rotary_angles
from steadytrain.stability.kernels import tf32
from steadytrain.stability.precision import autocast, unfused
from steadytrain_recipes.asr.conformer import ConformerBlock
from steadytrain_recipes.asr_ctc import ConformerConfig

CPU = torch.device("cpu")
MASK, ANGLES = length_mask(torch.tensor([9, 5, 1]), 9), rotary_angles(9, 8, CPU)


def stirred(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)
    return module


def block_and_inputs(kind):
    x = torch.randn(3, 9, 16, requires_grad=True)
    if kind == "conformer":
        config = ConformerConfig(width=16, heads=2, dropout=0)
        return stirred(ConformerBlock(config, Stability())), (x, MASK, ANGLES)
    extras = kind == "gated dit"
    block = stirred(DiTBlock(16, 2, 32, Stability(), qk_norm=extras, swiglu=extras))
    return block, (x, torch.randn(3, 16), *([MASK, ANGLES] if extras else []))


def results(module, inputs, precision="fp32"):
    """The output, and the gradients of the first input and of the parameters."""
    with autocast(inputs[0].device, precision):
        output = module(*inputs)
    direction = torch.linspace(-1, 1, output.numel()).sin().view(output.shape)
    wanted = [inputs[0], *(p for p in module.parameters() if p.requires_grad)]
    gradients = torch.autograd.grad(output, wanted, direction.to(output))
    return output.detach(), torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("fp16", 2e-3), ("bf16", 2e-2)])
@pytest.mark.parametrize("kind", ["dit", "gated dit", "conformer"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_block_gives_the_same_results_fused(device, kind, precision, error):
    block, inputs = block_and_inputs(kind)
    block, inputs = block.to(device), [tensor.to(device) for tensor in inputs]
    with tf32(allowed=False):
        fused = results(block, inputs, precision)
        with unfused():
            plain = results(block, inputs, precision)
    assert all(relative_error(*pair) < error for pair in zip(fused, plain, strict=True))
    assert all(type(m.weight) is nn.Parameter for m in block.modules() if isinstance(m, nn.Linear))


@pytest.mark.parametrize(("kind", "most"), [("dit", 58), ("conformer", 145)])
def test_a_block_launches_few_kernels(kind, most):
    block, inputs = block_and_inputs(kind)
    with autocast(CPU, "fp16"), Launches() as seen:
        output = block(*inputs)
        torch.autograd.grad(output, [inputs[0], *block.parameters()], output.detach())
    assert seen.counts.total() <= most


@pytest.mark.parametrize("is_channels_last", [True, False])
@pytest.mark.parametrize("scale", [1.0, 1e-3, 0.0])
def test_the_masked_group_norm_ignores_padding_fused(is_channels_last, scale):
    norm, mask = stirred(GroupNorm(2, 6, Stability())), length_mask(torch.tensor([7, 3, 1, 0]), 7)
    x = torch.randn(4, 7, 6).mT if is_channels_last else torch.randn(4, 6, 7)
    x = (x * scale + scale).masked_fill_(~mask[:, None], torch.nan).requires_grad_()
    fused = results(norm, (x, mask))
    with unfused():
        torch.testing.assert_close(fused, results(norm, (x, mask)), rtol=1e-4, atol=1e-4)
    assert torch.equal(fused[0][3], norm.bias.detach()[:, None].expand(6, 7))


def test_the_other_norms_give_the_same_results_fused():
    x = torch.randn(4, 6, 6, requires_grad=True)
    for norm in (GroupNorm(2, 6, Stability()), RMSNorm(6, Stability())):
        fused = results(stirred(norm), (x,))
        with unfused():
            torch.testing.assert_close(fused, results(norm, (x,)))


@pytest.mark.parametrize("layer", ["attention.qkv", "mlp.hidden", "mlp"])
def test_a_layer_in_fp32_gets_an_input_and_weights_that_were_never_rounded(layer):
    block, inputs = block_and_inputs("dit")
    with torch.no_grad():
        block.modulation.project.bias[[0, 48]] = 1e5  # both shifts
        for linear in (block.attention.qkv, block.mlp.hidden):
            linear.weight[:, 0] *= 1e-5
    assert not results(block, inputs, "fp16")[0].isfinite().all()
    other = "mlp" if layer.startswith("attention") else "attention"
    steadytrain.stabilize(block, [f"stability.fp32_modules=[{layer},{other}]"])
    with autocast(CPU, "fp16"):
        assert relative_error(block(*inputs).detach(), results(block, inputs)[0]) < 2e-3


def test_hooks_and_foreign_parts_see_what_they_saw_without_fusing():
    class InFp32(type(block_and_inputs("dit")[0].mlp)):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x)

    block, inputs = block_and_inputs("dit")
    block.mlp, seen = InFp32(16, 32), []
    block.attention.qkv.register_forward_pre_hook(lambda m, args: seen.extend([m.weight, *args]))
    results(block, inputs, "bf16")
    assert [tensor.dtype for tensor in seen] == [torch.float32] * 2


def test_frozen_weights_get_no_gradient_and_a_failure_leaves_the_parameters():
    block, inputs = block_and_inputs("dit")
    block.mlp.requires_grad_(False)
    with autocast(CPU, "bf16"):
        block(*inputs).sum().backward()
        with pytest.raises(RuntimeError):
            block(*inputs, MASK[:, :2])
    assert block.mlp.out.weight.grad is None
    assert block.attention.out.weight.grad.dtype == torch.float32
    assert type(copy.deepcopy(block).attention.out.weight) is nn.Parameter


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_changes_no_gradient(reentrant):
    block, inputs = block_and_inputs("conformer")
    found = []
    for call in (block, lambda *args: checkpoint(block, *args, use_reentrant=reentrant)):
        block.zero_grad()
        with autocast(CPU, "bf16"):
            call(*inputs).sum().backward()
        found.append([parameter.grad for parameter in block.parameters()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_second_and_forward_derivatives_work(precision):
    """As a gradient penalty and MeanFlow need. Only torch's math attention has them."""
    block, (x, condition) = block_and_inputs("dit")
    found = []
    for kernels in (nullcontext, unfused):
        math = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
        with kernels(), math, autocast(CPU, precision):
            (slope,) = torch.autograd.grad(block(x, condition).square().sum(), x, create_graph=True)
            (second,) = torch.autograd.grad(slope.square().mean(), block.mlp.hidden.weight)
            _, tangent = torch.func.jvp(lambda x: block(x, condition), (x,), (x.detach(),))
        found.append(torch.cat([second.flatten(), tangent.detach().flatten()]))
    assert relative_error(*found) < 5e-3
