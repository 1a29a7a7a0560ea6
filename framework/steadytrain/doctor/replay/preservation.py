"""Keep weights, gradients and autocast from a replay, and give each the same random numbers."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain._util.seeding import random_state_kept
from steadytrain._util.tensors import tensors_in
from steadytrain.doctor.replay.arithmetic import is_fused_attention
from steadytrain.doctor.replay.case import Part
from steadytrain.stability.precision import autocast, widen

_DRAWS = {
    *("bernoulli", "bernoulli_", "exponential_", "normal_", "uniform_", "random_"),
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm"),
    "native_dropout",
}


@contextmanager
def model_kept(model: nn.Module, device: torch.device, widened: Iterable[Tensor]) -> Iterator[None]:
    """The `widened` weights and buffers are in fp32 meanwhile."""
    torch.clear_autocast_cache()
    try:
        with (
            gradients_set_aside(model.parameters()),
            _data_kept(model, widened),
            random_state_kept(device),
            torch.enable_grad(),
            autocast(device, "fp32"),
        ):
            yield
    finally:
        torch.clear_autocast_cache()


@contextmanager
def gradients_set_aside(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Also the hooks through which an optimizer can step during backward."""
    saved = [(leaf, leaf.grad, dict(leaf._post_accumulate_grad_hooks or {})) for leaf in leaves]
    try:
        for leaf, _, hooks in saved:
            leaf.grad = None
            if hooks:
                leaf._post_accumulate_grad_hooks.clear()  # type: ignore[union-attr]
        yield
    finally:
        for leaf, gradient, hooks in saved:
            leaf.grad = gradient
            if hooks:
                leaf._post_accumulate_grad_hooks.update(hooks)  # type: ignore[union-attr]


class WeightBackups:
    """A forward pass may write to weights, as an embedding with `max_norm` does.

    Only those are copied, just before the write. Buffers have a snapshot of their own.
    """

    def __init__(self, model: nn.Module) -> None:
        self._unsaved: dict[int, list[Tensor]] = {}
        self._saved: list[tuple[Tensor, Tensor]] = []
        for data in (parameter.data for parameter in model.parameters()):
            self._unsaved.setdefault(_address(data), []).append(data)

    def before(self, func: Any, args: Any, kwargs: Any) -> None:
        """For an operation that writes to some of its arguments."""
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                for tensor in tensors_in(given.get(argument.name)):
                    written = self._unsaved.pop(_address(tensor), [])
                    self._saved += [(data, data.clone()) for data in written]

    def restore(self) -> None:
        for data, saved in self._saved:
            data.copy_(saved)


def random_state(device: torch.device) -> list[Any]:
    """Comparable, to tell whether anything was drawn."""
    states = [torch.get_rng_state()]
    states += [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    arrays = [*(state.numpy() for state in states), *map(np.asarray, np.random.get_state())]
    return [random.getstate(), *(array.tobytes() for array in arrays)]


def _address(tensor: Tensor) -> int:
    has_own_memory = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if has_own_memory else id(tensor)


def needed_wide(model: nn.Module, everything: bool) -> Iterator[Tensor]:
    """For an fp32 replay, which widens a frozen matrix only while an operation uses it.

    torch checks the dtypes of biases and of an RNN's weights before a replay can step in.
    """
    yield from model.buffers()
    for module in model.modules():
        is_checked = everything or isinstance(module, nn.RNNBase)
        own = module.parameters(recurse=False)
        yield from (p for p in own if is_checked or p.requires_grad or p.ndim < 2)


@contextmanager
def _data_kept(model: nn.Module, widened: Iterable[Tensor]) -> Iterator[None]:
    originals = {tensor: tensor.data for tensor in (*model.parameters(), *model.buffers())}
    try:
        for tensor in widened:
            tensor.data = widen(tensor.data)
        yield
    finally:
        for tensor, data in originals.items():
            tensor.grad, tensor.data = None, data


class RandomTape:
    """The same seed is not enough: kernels draw differently for another dtype or shape."""

    def __init__(self, other_seed: int | None = None) -> None:
        """`other_seed` is for the generators that the step passes to operations itself."""
        self._other_seed, self.met_generator = other_seed, False
        self._draws: dict[tuple[int, Any, int], Tensor] = {}
        self._seen: Counter[Any] = Counter()
        self._generators: dict[torch.Generator, Tensor] = {}
        self.met_attention = self.met_attention_dropout = False
        """Fused attention draws inside its kernel, where no tape can reach."""
        self.attention_dropout = True
        """False switches that dropout off."""

    def start(self, part: Part) -> None:
        self._part = part
        self._seen.clear()

    def restore_generators(self) -> None:
        while self._generators:
            generator, state = self._generators.popitem()
            generator.set_state(state)

    def call(self, run: Callable[[Any, Any, Any], Any], func: Any, args: Any, kwargs: Any) -> Any:
        """For an operation that draws random numbers."""
        generator = kwargs.get("generator")
        if generator is not None and generator not in self._generators:
            self._generators[generator], self.met_generator = generator.get_state(), True
            if self._other_seed is not None:
                generator.manual_seed(self._other_seed + len(self._generators))
        if is_fused_attention(func):
            args = self._attention_arguments(func, args)
        result = run(func, args, kwargs)
        name = func.overloadpacket.__name__
        if name not in _DRAWS:
            return result
        self._seen[func] += 1
        key = self._part.number, func, self._seen[func]
        drawn = result[1] if name == "native_dropout" else result
        if key not in self._draws:
            self._draws[key] = drawn.clone()
        elif (recorded := self._fitted(self._draws[key], drawn)) is not None:
            drawn.copy_(recorded)
            if name == "native_dropout" and args[2] is not False and args[1] < 1:
                result[0].copy_(args[0] * drawn / (1 - args[1]))
        return result

    def _attention_arguments(self, func: Any, args: Any) -> Any:
        given = dict(
            zip((argument.name for argument in func._schema.arguments), args, strict=False)
        )
        self.met_attention = True
        if not given.get("dropout_p"):
            return args
        self.met_attention_dropout = True
        return args if self.attention_dropout else tuple((given | {"dropout_p": 0.0}).values())

    def _fitted(self, recorded: Tensor, drawn: Tensor) -> Tensor | None:
        size, kept = self._part.size, self._part.kept
        if recorded.shape == drawn.shape:
            return recorded
        if kept and recorded.shape[1:] == drawn.shape[1:] and len(recorded) % size == 0:
            rows = recorded.unflatten(0, (size, -1))[kept].flatten(0, 1)
            return rows if rows.shape == drawn.shape else None
        return None
