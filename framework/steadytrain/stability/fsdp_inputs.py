"""FSDP2's mixed-precision policy casts a module's inputs, which would downcast an fp32 stream."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from steadytrain.stability.patching import Forward, is_patchable, patch


class FsdpInputs:
    """Turns those casts off for `modules`, also if the model is sharded later."""

    def __init__(self, model: nn.Module, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._policies: dict[Any, Any] = {}
        self._patch = patch(model, self._call) if modules and is_patchable(model) else None
        self._turn_off()

    def remove(self) -> None:
        if self._patch:
            self._patch.remove()
        for state, policy in self._policies.items():
            state._mp_policy = policy

    def _call(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._turn_off()
        return forward(*args, **kwargs)

    def _turn_off(self) -> None:
        for module in self._modules:
            get_state = getattr(type(module), "_get_fsdp_state", None)
            if get_state and (state := get_state(module)) not in self._policies:
                self._policies[state] = policy = state._mp_policy
                state._mp_policy = replace(policy, cast_forward_inputs=False, output_dtype=None)
