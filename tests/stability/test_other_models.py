"""The dtype flags on unedited diffusers, transformers and plain PyTorch models."""

import copy
import inspect
import logging
from functools import partial
from types import MethodType

import peft
import pytest
import torch
import transformers
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import foreign
from cuda_stand_ins import cuda_autocast
from families import FAMILIES, HalfShare, output_of
from helpers import assert_same, relative_error
from steadytrain import Guards, InputError, ModelLayout, Stability, stabilize
from steadytrain._util.tensors import unsharded
from steadytrain.nn import DiTBlock
from steadytrain.stability.applying import RunGuards
from steadytrain.stability.precision import autocast, fast_matmuls

RESIDUAL, MODULATION, NORM = FLAGS = [
    f"stability.fp32_{part}=true" for part in ("residual", "modulation", "norm")
]
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
# The dtype of the weights, and that of autocast.
SETTINGS = {"fp32 weights": (FP32, FP16), "fp16 weights": (FP16, FP16), "no autocast": (FP16, None)}
PLANTED = [(name, "stream") for name in FAMILIES]
PLANTED += [(name, "gate") for name, family in FAMILIES.items() if family.gates]
# An fp32 embedding or norm makes these streams fp32, so with such weights they cannot overflow.
WIDE_BY_THEIR_WEIGHTS = ("z_image", "whisper", "t5")


def stored_in(model, dtype):
    return nn.Module.to(model, dtype)  # diffusers' own `to` warns


def run(model, inputs, weights, autocast):
    with HalfShare() as counter, torch.autocast("cpu", autocast or FP16, enabled=bool(autocast)):
        return output_of(model, inputs, weights), counter.share


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(("name", "where"), PLANTED)
@torch.no_grad()
def test_a_planted_overflow_is_cured(name, where, setting):
    (weights, autocast), family = SETTINGS[setting], FAMILIES[name]
    model, inputs = family.planted(where), family.inputs()
    exact = output_of(model, inputs, FP32)
    plain, _ = run(stored_in(model, weights), inputs, weights, autocast)
    is_right = relative_error(plain, exact) < 0.01
    assert is_right == (weights == FP32 and name in WIDE_BY_THEIR_WEIGHTS)

    stabilize(model, FLAGS)
    cured, half_share = run(model, inputs, weights, autocast)
    assert relative_error(cured, exact) < 0.01
    assert half_share >= 0.9
    assert cured.dtype == plain.dtype


@pytest.mark.parametrize(("name", "where"), PLANTED)
@torch.no_grad()
def test_a_planted_overflow_is_cured_under_cudas_autocast(name, where):
    model, inputs = FAMILIES[name].planted(where), FAMILIES[name].inputs()
    exact = output_of(model, inputs, FP32)
    with cuda_autocast():
        plain, _ = run(stored_in(model, FP16), inputs, FP16, FP16)
        stabilize(model, FLAGS)
        cured, half_share = run(model, inputs, FP16, FP16)
    assert not relative_error(plain, exact) < 0.01
    assert relative_error(cured, exact) < 0.01 and half_share >= 0.9


@pytest.mark.parametrize(("factor", "dtype"), [(None, FP16), (1e6, FP32)])
@torch.no_grad()
def test_a_branch_joined_to_hidden_values_stays_half_unless_it_was_changed(factor, dtype):
    family, joined = FAMILIES["flux"], []
    model = stored_in(family.planted(None), FP16)
    stabilize(model, [RESIDUAL])
    block = model.single_transformer_blocks[0]
    block.attn.register_forward_hook(lambda _, args, out: out.mul_(factor) if factor else None)
    block.proj_out.register_forward_pre_hook(lambda _, args: joined.append(args[0]))
    run(model, family.inputs(), FP16, None)
    assert joined[0].dtype == dtype and joined[0].isfinite().all()


def with_lora(name, where, dtype):
    family = FAMILIES[name]
    model = stored_in(family.planted(where), dtype)
    lora = peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    peft.inject_adapter_in_model(lora, model)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = torch.randn(parameter.shape) / 10
    return model, family.inputs()


def gradient(model, inputs, weights, autocast, scale=4096):
    model.zero_grad()
    with HalfShare():
        output, _ = run(model, inputs, weights, autocast)
        (scale * (output.float() - 1).square().mean()).backward()
    gradients = [unsharded(p.grad).flatten() for p in model.parameters() if p.grad is not None]
    return torch.cat(gradients) / scale


@pytest.mark.parametrize("autocast", [FP16, None])
def test_adapters_under_checkpointing_get_fp32s_gradient(autocast):
    model, inputs = with_lora("cosmos", "gate", FP16)
    exact = gradient(copy.deepcopy(model).float(), inputs, FP32, None)
    model.enable_gradient_checkpointing()
    assert not gradient(model, inputs, FP16, autocast).isfinite().all()
    stabilize(model, FLAGS)
    assert relative_error(gradient(model, inputs, FP16, autocast), exact) < 0.05


@pytest.fixture
def cpu_mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield distributed.device_mesh.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@pytest.mark.parametrize("flags_come", ["first", "last"])
def test_under_fsdp2s_own_mixed_precision(cpu_mesh, flags_come):
    model, inputs = with_lora("cosmos", "gate", FP32)
    exact = gradient(model, inputs, FP32, None)
    model.enable_gradient_checkpointing()
    stabilize(model, FLAGS * (flags_come == "first"))
    for module in (*model.transformer_blocks, model):
        fully_shard(module, mesh=cpu_mesh, mp_policy=MixedPrecisionPolicy(FP16, FP32))
    guards = stabilize(model, FLAGS * (flags_come == "last"))
    assert relative_error(gradient(model, inputs, FP16, None), exact) < 0.05
    guards.remove()
    assert not run(model, inputs, FP16, None)[0].isfinite().all()


@pytest.mark.parametrize("how", ["hooks, then flags", "flags, then hooks", "plain"])
@torch.no_grad()
def test_weights_stored_in_fp8(how):
    family, fp8 = FAMILIES["flux"], torch.float8_e5m2
    model, inputs = stored_in(family.planted("gate"), fp8), family.inputs()
    exact = output_of(model.float(), inputs, FP32)
    if how == "plain":
        stored_in(model, fp8)
    guards = stabilize(model, FLAGS * (how != "hooks, then flags"))
    if how != "plain":
        stored_in(model, FP16).enable_layerwise_casting(fp8, FP16)
        stabilize(model, FLAGS)
    before = copy.deepcopy(model.state_dict())
    autocast = FP16 if how == "plain" else None
    assert relative_error(run(model, inputs, FP16, autocast)[0], exact) < 0.01
    assert_same(
        *({k: t.view(torch.uint8) for k, t in s.items()} for s in (model.state_dict(), before))
    )
    guards.remove()
    if how != "plain":
        assert not run(model, inputs, FP16, autocast)[0].isfinite().all()


@pytest.mark.parametrize(("autocast", "checkpointed"), [(FP16, True), (None, False)])
def test_it_compiles_to_one_graph(autocast, checkpointed):
    model, inputs = with_lora("cosmos", "gate", FP16)
    del model.transformer_blocks[1:]
    exact = output_of(copy.deepcopy(model).float(), inputs, FP32).detach()
    if checkpointed:
        model.enable_gradient_checkpointing()
    stabilize(model, FLAGS)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.autocast("cpu", FP16, enabled=bool(autocast)):
        assert relative_error(output_of(compiled, inputs, FP16).detach(), exact) < 0.01


def test_blocks_that_are_compiled_one_by_one_share_their_graphs():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model, graphs = Plain(partial(foreign.Block, 10_000)), []
    model.items.extend(foreign.Block(10_000) for _ in range(7))
    stabilize(model.half(), FLAGS)
    torch.compiler.reset()
    for block in model.items:
        block.compile(backend=backend, fullgraph=True)
    assert output_of(model, plain_inputs(), FP16).isfinite().all()
    assert len(graphs) == 2  # the first block's stream comes in half precision


def test_a_forward_that_is_bound_anew_as_accelerate_does_keeps_the_flags():
    model = foreign.Gated()
    stabilize(model.half(), RESIDUAL)
    model.forward = MethodType(torch.no_grad()(model.forward.__func__), model)
    output = model(*(tensor.half() for tensor in plain_inputs().values()))
    assert 65_504 < output.max() < torch.inf


def test_whisper_generates_with_no_autocast_what_it_does_in_fp32():
    model, features = FAMILIES["whisper"].planted("stream"), torch.randn(2, 16, 40)
    generate = partial(transformers.GenerationMixin.generate, model, max_new_tokens=4)
    options = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 4}
    exact = torch.stack(generate(features, **options).logits)
    stabilize(model.half(), FLAGS)
    assert relative_error(torch.stack(generate(features.half(), **options).logits), exact) < 0.01


def plain_inputs(*shape):
    return {"x": torch.randn(*(shape or (2, 64)), foreign.WIDTH), "c": torch.ones(2, foreign.WIDTH)}


class Plain(foreign.Stack):
    def forward(self, x, c):
        return [super().forward(x, c)]


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    "block",
    [
        *("Block", "CastsLikeItsBranch", "Clips", "InPlace", "FunctionalNorm"),
        *("CheckpointsAMethod", "BranchOnly", "Gated", "InlineAttention", "Casts"),
    ],
)
def test_plain_blocks_need_only_fp32_residual(block, setting):
    weights, autocast = SETTINGS[setting]
    model, inputs = Plain(getattr(foreign, block)).half().float(), plain_inputs()
    with torch.no_grad(), pytest.MonkeyPatch.context() as no_cast:
        no_cast.setattr(torch.Tensor, "half", lambda tensor: tensor, raising=False)
        no_cast.setattr(torch, "clamp", lambda tensor, **_: tensor)
        exact = output_of(model, inputs, FP32)
    plain, _ = run(model.to(weights), inputs, weights, autocast)
    is_wide_already = (block, weights) == ("Casts", FP32)
    assert (relative_error(plain.detach(), exact) < 0.01) == is_wide_already

    stabilize(model, RESIDUAL)
    cured, half_share = run(model, inputs, weights, autocast)
    assert (relative_error(cured.detach(), exact) < 0.01, half_share) == (True, 1)
    assert gradient(model, inputs, weights, autocast, scale=1).isfinite().all()


@pytest.mark.parametrize("setting", SETTINGS)
@torch.no_grad()
def test_a_gate_beyond_fp16_needs_fp32_modulation_too(setting):
    weights, autocast = SETTINGS[setting]
    model, inputs = Plain(partial(foreign.Gated, 10, 1e5)).half().float(), plain_inputs()
    exact = output_of(model, inputs, FP32)
    stabilize(model.to(weights), RESIDUAL)
    assert not run(model, inputs, weights, autocast)[0].isfinite().all()
    stabilize(model, MODULATION)
    cured, half_share = run(model, inputs, weights, autocast)
    assert relative_error(cured, exact) < 0.01 and half_share >= 0.9


class InlineGated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.mix = (nn.Linear(foreign.WIDTH, foreign.WIDTH) for _ in range(2))

    def forward(self, x, c):
        return x + self.gate(c) * self.mix(x)


@pytest.mark.parametrize(("block", "share"), [(InlineGated, 0.75), (foreign.Gated, 0.9)])
def test_a_stream_of_flat_tokens_is_not_taken_for_conditioning(block, share):
    model = Plain(block)
    stabilize(model, MODULATION)
    assert run(model, plain_inputs(2), FP32, FP16)[1] >= share


def test_a_layout_states_what_the_search_cannot_tell():
    model, inputs = Plain(partial(foreign.Gated, 10, 1e5)), plain_inputs()
    inputs["c"] = torch.ones(2, 64, foreign.WIDTH)  # one vector for each token
    with_search = stabilize(model, FLAGS)
    assert not run(model, inputs, FP32, FP16)[0].isfinite().all()
    with_search.remove()
    model.layout = ModelLayout(conditioning=["items.*.c"], norms=[])
    guards = stabilize(model, FLAGS)
    assert run(model, inputs, FP32, FP16)[0].isfinite().all()
    assert guards.reached["fp32_modulation"] == ["items.0.c", "items.1.c", "items.2.c"]
    assert guards.reached["fp32_norm"] == []
    guards.remove()
    model.layout = ModelLayout(blocks=["itms"])
    with pytest.raises(InputError, match=r"ModelLayout.blocks: .* Did you mean 'items'"):
        stabilize(model, FLAGS)


class OwnRms(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def test_fp32_norm_reaches_a_norm_by_what_it_computes():
    model, x = nn.Sequential(nn.Linear(8, 8), OwnRms(), nn.Linear(8, 8)), 1000 * torch.randn(4, 8)
    exact = model(x).detach()
    assert relative_error(model.half()(x.half()).detach(), exact) > 0.5
    assert stabilize(model, NORM).reached == {"fp32_norm": ["1"]}
    assert relative_error(model(x.half()).detach(), exact) < 0.01


@pytest.mark.parametrize("autocast", [FP16, None])
@pytest.mark.parametrize("stored", [FP16, BF16])
def test_fp32_modules_widens_weights_for_the_call_only(stored, autocast):
    inner = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.BatchNorm1d(8))
    model, x = nn.Sequential(inner, nn.GRU(8, 8)), torch.randn(2, 3, 8)[0]
    inner[0].weight.data *= 1e5
    inner[2].momentum = 1e-9
    inner[0].requires_grad_(False)
    exact = copy.deepcopy(model.to(stored)).float()(3 * x)[0].detach()
    weights = {name: (p.data_ptr(), p.dtype) for name, p in model.named_parameters()}
    stabilize(model, "stability.fp32_modules=['0']")
    with torch.autocast("cpu", stored, enabled=bool(autocast)):
        output = model((3 * x).to(stored).requires_grad_())[0]
    output.sum().backward()
    assert relative_error(output.detach(), exact) < 0.05
    assert weights == {name: (p.data_ptr(), p.dtype) for name, p in model.named_parameters()}
    assert inner[2].running_var.max() > 1  # the statistics still move


def test_our_own_block_takes_half_precision_weights():
    block, x, c = DiTBlock(16, 2, 16, Stability()), torch.randn(2, 5, 16), torch.ones(2, 16)
    block.modulation.project.weight.data.view(6, 16, 16)[5] = 10_000
    exact = block.half().float()(x, c).detach()
    Guards(block.half(), block.modulation.stability)
    assert exact.abs().max() > 65_504
    assert relative_error(block(x.half(), c.half()).detach(), exact) < 0.01


def test_only_the_flags_named_are_applied_and_each_says_what_it_reached(caplog):
    caplog.set_level(logging.INFO)
    guards = stabilize(Plain(), [RESIDUAL, MODULATION])
    assert guards.reached == {
        "fp32_residual": ["items.0", "items.1", "items.2"],
        "fp32_modulation": [],
    }
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("INFO", "stability.fp32_residual reaches 3 residual blocks (items.*)"),
        ("WARNING", str(guards).splitlines()[1]),
    ]
    assert "stability.fp32_modulation reaches nothing" in str(guards)
    unstructured = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    assert not any(stabilize(unstructured, FLAGS).reached.values())


def test_everything_is_undone():
    def state():
        attributes = [sorted(vars(module)) for module in model.modules()]
        hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()]
        return attributes, hooks, flags.model_dump()

    model, inputs, flags = Plain(foreign.Clips).half(), plain_inputs(), Stability(fp32_norm=False)
    before, output = state(), output_of(model, inputs, FP16)
    more = ["stability.zero_infinity=true", "stability.fp32_modules=[last]"]
    guards = stabilize(model, [*FLAGS, *more, "stability.grad_clamp=5"], flags)
    assert list(inspect.signature(model.forward).parameters) == ["x", "c"]
    with pytest.raises(InputError, match="no module matches"):
        stabilize(model, "stability.fp32_modules=[lost]")
    duplicate = copy.deepcopy(model)
    cured = output_of(model, inputs, FP16)
    assert relative_error(cured.detach(), output.detach().float()) > 0.01
    guards.remove()
    assert_same(output_of(model, inputs, FP16), output)
    assert_same(output_of(duplicate, inputs, FP16), cured)
    Guards.of(duplicate).remove()
    assert state() == before


def test_the_flags_leave_fp32_bit_for_bit():
    model, inputs = FAMILIES["flux"].planted(None), FAMILIES["flux"].inputs()
    plain = gradient(model, inputs, FP32, None)
    Guards(model, Stability())
    assert_same(gradient(model, inputs, FP32, None), plain)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_large_frozen_weights_widened_in_parts_or_in_a_buffer_give_the_same_result(precision):
    model = nn.Sequential(nn.Linear(1024, 1100), nn.Linear(1100, 1024)).bfloat16()
    exact, x = copy.deepcopy(model).float(), torch.randn(2, 3, 1024, requires_grad=True)
    RunGuards(model.requires_grad_(False), Stability())
    with fast_matmuls(x.device, precision), autocast(x.device, precision):
        found = model(x), *torch.autograd.grad(model(x).float().square().sum(), x)
    expected = exact(x), *torch.autograd.grad(exact(x).square().sum(), x)
    errors = [relative_error(a.detach(), b.detach()) for a, b in zip(found, expected, strict=True)]
    assert max(errors) < (1e-5 if precision == "fp32" else 1e-2)
