"""Make every replay see the random numbers of the first, in any dtype and for any rows."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steadytrain.doctor.arithmetic import is_fused_attention
from steadytrain.doctor.case import Part

_DRAWS = {
    *("bernoulli", "bernoulli_", "exponential_", "normal_", "uniform_", "random_"),
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm"),
    "native_dropout",
}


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
