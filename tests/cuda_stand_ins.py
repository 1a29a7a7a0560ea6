"""What CUDA does differently, on a CPU. Written from torch's source, and each lasts for a block."""

import math
import re
import threading
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.nn import functional
from torch.utils import _python_dispatch as dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


@contextmanager
def _kernels(key, by_name):
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that they override torch's
            for name, kernel in by_name.items():
                library.impl(name, kernel, key)
        yield


def cuda_autocast_lists():
    """By operator, its policy, from the header that this torch was built with."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    policies = {}
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        body = re.search(rf"#define AT_FORALL_{policy}\(_\)(.*?)\n\n", header, re.DOTALL)[1]
        for name, overload in re.findall(r"_\((\w+)(?:,\s*(\w+))?\)", body):
            policies[f"{name}.{overload}".rstrip(".")] = policy
    return policies


def _under_policy(name, policy, *args, **kwargs):
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(aten, packet), overload or "default")

    def is_eligible(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return is_float and value.dtype != torch.float64

    dtype = torch.get_autocast_dtype("cpu")
    dtypes = {leaf.dtype for leaf in tree_leaves((args, kwargs)) if is_eligible(leaf)}
    with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):
        if policy == "FP32_SET_OPT_DTYPE":
            given = dict(zip((a.name for a in operator._schema.arguments), args, strict=False))
            if is_eligible(args[0]) and (given | kwargs).get("dtype") is None:
                args = (args[0].float(), *args[1:])
        elif policy:
            if policy == "FP32" or (policy == "PROMOTE" and torch.float32 in dtypes):
                dtype = torch.float32
            args, kwargs = tree_map_only(is_eligible, lambda t: t.to(dtype), (args, kwargs))
        return operator(*args, **kwargs)


def cuda_autocast():
    """The CPU's autocast follows CUDA's lists, and leaves alone what only its own lists have."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    own = (name.removeprefix("aten::") for name in registered if name.startswith("aten::"))
    policies = dict.fromkeys(own) | cuda_autocast_lists()
    kernels = {name: partial(_under_policy, name, policy) for name, policy in policies.items()}
    return _kernels("AutocastCPU", kernels)


class EfficientAttention:
    """The memory-efficient kernel: it wants aligned masks, pads its log-sum-exp with infinity, and
    draws its dropout inside, differently in each dtype. `spoils` names a pass to get wrong."""

    def __init__(self, spoils=None):
        self.spoils, self.calls = spoils, 0

    @contextmanager
    def installed(self):
        name = "_scaled_dot_product_efficient_attention"
        choose = partial(self._choose, functional.scaled_dot_product_attention)
        with (
            _kernels("CPU", {name: self._forward, f"{name}_backward": self._backward}),
            mock.patch.object(functional, "scaled_dot_product_attention", choose),
        ):
            yield self

    def _choose(self, torchs, query, key, value, attn_mask=None, dropout_p=0.0, **options):
        if not torch.backends.cuda.mem_efficient_sdp_enabled():
            return torchs(query, key, value, attn_mask, dropout_p, **options)
        inputs, bias = [query, key, value], None
        if torch.is_autocast_enabled("cpu"):
            inputs = [tensor.to(torch.get_autocast_dtype("cpu")) for tensor in inputs]
        if attn_mask is not None:
            keys = key.shape[2]
            bias = inputs[0].new_zeros(*attn_mask.shape[:-1], 8 * math.ceil(keys / 8))[..., :keys]
            is_bool = attn_mask.dtype == torch.bool
            bias = bias.masked_fill_(~attn_mask, -math.inf) if is_bool else bias.copy_(attn_mask)
            bias = bias.expand(*query.shape[:3], keys)
        kernel = aten._scaled_dot_product_efficient_attention
        return kernel(*inputs, bias, True, dropout_p, scale=options.get("scale"))[0]

    def _forward(self, query, key, value, bias, wants_lse, dropout_p=0.0, causal=False, scale=None):
        self.calls += 1
        seed = torch.randint(2**31, ()) if dropout_p else torch.tensor(0)
        inputs, options, _ = self._for_the_cpu(query, key, value, bias, dropout_p, seed, scale)
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, **options)
        lse = functional.pad(lse, (0, -lse.shape[-1] % 32), value=math.inf)
        return self._result("forward", output, query.dtype), lse, seed, torch.tensor(0)

    def _backward(self, grad, query, key, value, bias, output, lse, seed, _, p, *more, scale=None):
        inputs, options, kept = self._for_the_cpu(query, key, value, bias, p, seed, scale)
        saved = output.float(), lse[..., : query.shape[2]].contiguous()
        of_query, of_key, of_value = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad.float(), *inputs, *saved, 0.0, False, **options
        )
        gradients = of_query, of_key, of_value * kept
        return *(self._result("backward", g, query.dtype) for g in gradients), None

    def _for_the_cpu(self, query, key, value, bias, dropout_p, seed, scale):
        alignment = 16 // query.dtype.itemsize
        if bias is not None and any(
            size > 1 and stride % alignment
            for size, stride in zip(bias.shape[:3], bias.stride(), strict=False)
        ):
            raise RuntimeError("attn_bias is not correctly aligned")
        generator = torch.Generator().manual_seed(int(seed) + query.dtype.itemsize)
        draws = torch.rand(*value.shape[:3], 1, generator=generator)  # it drops whole keys
        kept = (draws >= dropout_p) / (1 - dropout_p)
        options = {"attn_mask": None if bias is None else bias.float(), "scale": scale}
        return (query.float(), key.float(), value.float() * kept), options, kept

    def _result(self, phase, tensor, dtype):
        return (tensor * math.nan if phase == self.spoils else tensor).to(dtype)


@contextmanager
def device_thread():
    """Backward runs on another thread, with the caller's modes, unless multithreading is off."""
    backward, caller = torch.autograd.backward, threading.current_thread()

    def on_a_thread(*args, **kwargs):
        if threading.current_thread() is not caller or not torch._C._is_multithreading_enabled():
            return backward(*args, **kwargs)
        modes = dispatch._get_current_dispatch_mode_stack()

        def run():
            for mode in modes:
                dispatch._push_mode(mode)
            backward(*args, **kwargs)
            for _ in modes:
                dispatch._pop_mode()

        thread = threading.Thread(target=run)
        thread.start()
        return thread.join()

    with mock.patch.object(torch.autograd, "backward", on_a_thread):
        yield
