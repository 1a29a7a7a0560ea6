"""Blocks and losses in a plain PyTorch script."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from helpers import CPU, relative_error
from steadytrain import InputError, Stability, nn
from steadytrain.stability.precision import _RoundedMatmuls, autocast

NORMS = {
    "layer": (lambda flags: nn.LayerNorm(8, flags), lambda x: functional.layer_norm(x, (8,))),
    "rms": (lambda flags: nn.RMSNorm(8, flags), lambda x: functional.rms_norm(x, (8,), eps=1e-6)),
    "group": (lambda flags: nn.GroupNorm(2, 8, flags), lambda x: functional.group_norm(x, 2)),
}


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("shape", [(3, 8), (3, 8, 8), (2, 8, 3, 8), (2, 8, 2, 3, 8)])
def test_fp32_norm_for_any_shape(kind, shape):
    make, reference = NORMS[kind]
    flags, x = Stability(), torch.randn(shape)
    norm = make(flags).requires_grad_(False)
    torch.testing.assert_close(norm(x), reference(x), atol=1e-4, rtol=1e-4)
    large = (1000 * x).half()
    assert norm(large).dtype == torch.float16
    assert relative_error(norm(large), reference(large.float())) < 1e-3

    flags.fp32_norm = False
    assert relative_error(norm(x.half()), reference(x)) < 1e-2
    assert relative_error(norm(large), reference(large.float())) > 0.5


@pytest.mark.parametrize("kind", NORMS)
def test_fp32_norm_keeps_a_small_epsilon(kind):
    flags, zeros = Stability(), torch.zeros(2, 8, 8, dtype=torch.float16)
    norm = NORMS[kind][0](flags)
    norm.eps = 1e-8
    assert norm(zeros).isfinite().all()
    flags.fp32_norm = False
    assert norm(zeros).isnan().all()


def test_masked_group_norm_ignores_whatever_the_padding_holds():
    x, lengths = torch.randn(3, 8, 10), torch.tensor([10, 4, 0])
    mask = torch.arange(10) < lengths[:, None]
    found = nn.GroupNorm(2, 8, Stability())(x.masked_fill(~mask[:, None], torch.nan), mask)
    assert found.isfinite().all()
    torch.testing.assert_close(found[1:2, :, :4], functional.group_norm(x[1:2, :, :4], 2))


def test_the_gate_product_is_fp32_under_fp32_residual():
    flags, large = Stability(), torch.full((1,), 300.0, dtype=torch.float16)
    add = nn.ResidualAdd(flags)
    with autocast(CPU, "fp16"):
        assert add(torch.ones(1), large, large).item() == 90_001
        flags.fp32_residual = False
        assert add(torch.ones(1), large, large).isinf().all()  # even from an fp32 stream


@pytest.mark.parametrize("fp32_modulation", [True, False])
def test_bf16_keeps_all_thousand_timesteps_apart(fp32_modulation):
    embedding = nn.TimestepEmbedding(32, Stability(fp32_modulation=fp32_modulation))
    timesteps = torch.arange(1000.0)
    assert len(timesteps.bfloat16().unique()) < 600
    with autocast(CPU, "bf16"):
        assert len(embedding(timesteps).float().unique(dim=0)) == 1000


def test_a_dit_block_starts_as_the_identity():
    x = torch.randn(2, 5, 16)
    assert torch.equal(nn.DiTBlock(16, 2, 32, Stability())(x, torch.randn(2, 16)), x)


def test_qk_norm_bounds_attention():
    x = torch.randn(1, 6, 16)
    for qk_norm in (True, False):
        attention = nn.SelfAttention(16, 2, Stability(), qk_norm).requires_grad_(False)
        before = attention(x)
        attention.qkv.weight[:32] *= 100
        assert (relative_error(attention(x), before) < 1e-3) == qk_norm


def test_swiglu_is_gated_and_costs_no_more_parameters():
    plain, gated = nn.FeedForward(96, 192), nn.FeedForward(96, 192, swiglu=True)
    assert len({sum(p.numel() for p in mlp.parameters()) for mlp in (plain, gated)}) == 1
    x = torch.randn(3, 96)
    assert (gated(x) != gated.out.bias).all()
    gated.gate.weight.data.zero_()
    assert (gated(x) == gated.out.bias).all()


def test_rotary_attention_sees_only_relative_positions():
    attention, x = nn.SelfAttention(16, 2, Stability()), torch.randn(1, 6, 16)
    angles = nn.rotary_angles(20, 8, CPU)
    torch.testing.assert_close(attention(x, angles=angles[:6]), attention(x, angles=angles[9:15]))
    assert not torch.allclose(attention(x, angles=angles[:6]), attention(x), atol=1e-3)


def ctc(tokens, frames, zero_infinity=True, logits=None):
    logits = torch.randn(1, frames, 4) if logits is None else logits
    sizes = torch.tensor([frames]), torch.tensor([[*tokens, 0]]), torch.tensor([len(tokens)])
    return nn.ctc_loss(logits, *sizes, Stability(zero_infinity=zero_infinity))


@given(st.lists(st.integers(1, 3), max_size=8), st.integers(1, 12))
def test_exactly_what_ctc_cannot_align_is_zeroed(tokens, frames):
    logits = torch.randn(1, frames, 4, requires_grad=True)
    plain, guarded = ctc(tokens, frames, False, logits), ctc(tokens, frames, True, logits)
    unalignable = frames < nn.ctc_frames_needed(tokens)
    assert plain.values.isinf().item() == guarded.zeroed.item() == unalignable
    assert guarded.values.item() == (0 if unalignable else plain.values.item())
    guarded.values.sum().backward()
    assert logits.grad.isfinite().all()
    assert logits.grad.any().item() != unalignable


def test_zero_infinity_does_not_hide_nan():
    losses = ctc([1], 4, logits=torch.full((1, 4, 4), torch.nan))
    assert losses.values.isnan().item()
    assert not losses.zeroed.item()


@pytest.mark.parametrize("label", [0, 4, -1])
def test_a_label_that_is_the_blank_or_out_of_range_is_refused(label):
    with pytest.raises(InputError, match=f"Label {label} in row 0"):
        ctc([1, label], 8)


def test_rounded_products_overflow_where_native_fp16_does():
    def run():
        weight = torch.tensor([[200.0, 200.0], [0.1, 0.3]]).half().requires_grad_()
        out = functional.linear(torch.full((2, 2), 200.0).half(), weight)
        out.backward(torch.tensor([[300.0, 1.0]] * 2).half())
        return out, weight.grad

    with _RoundedMatmuls():
        rounded = run()
    torch.testing.assert_close(rounded, run())
    assert all(part.isinf().any() and part.isfinite().any() for part in rounded)


@pytest.mark.parametrize("share", [0.0, 0.1, 0.5, 1.0])
def test_dropout_drops_its_share_of_each_column_and_keeps_the_mean(share):
    dropout, ones = nn.Dropout(share), torch.ones(20_000, 7)
    dropped = dropout(ones)
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([share] * 7, abs=0.015)
    assert dropped.mean() == pytest.approx(float(share < 1), abs=0.01)
    assert torch.equal(dropout.eval()(ones), ones)
