"""What an update changes beside the weights: the optimizers' state, and the EMA."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from steadytrain._util.tensors import sharded_like, tensors_in
from steadytrain.distributed.ranks import ALONE, Ranks
from steadytrain.optim.muon import Muon
from steadytrain.optim.optimizers import OptimizerConfig
from steadytrain.optim.selection import apply_lr_factors

_NOT_STATE = ("params", "param_names", "lr")  # the schedule sets the learning rate


class Optimizers:
    """The optimizers of one model, driven as one."""

    def __init__(
        self, config: OptimizerConfig, model: nn.Module, ranks: Ranks = ALONE, is_bf16: bool = False
    ) -> None:
        _ = config.chosen_lr  # a subclass may read `lr` itself
        self.all = config.build(model)
        for optimizer in self.all:
            if isinstance(optimizer, Muon):
                optimizer.ranks, optimizer.is_bf16_run = ranks, is_bf16
        apply_lr_factors(self.all, model, config.lr_factors)
        self._names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self.peak_lrs = [group["lr"] for group in self.param_groups]
        self.shared_state = SharedState(self.all)

    def scale_learning_rates(self, factor: float) -> None:
        for group, peak in zip(self.param_groups, self.peak_lrs, strict=True):
            group["lr"] = peak * factor

    def state_dict(self) -> dict[str, Any]:
        # Not torch's get_optimizer_state_dict and set_optimizer_state_dict: on an optimizer without
        # state, both take a step on zero gradients, which shifts Adam's bias correction. They also
        # fail on state that belongs to no parameter, and load `param_groups` over the config's.
        states = (item for each in self.all for item in each.state.items())
        return {self._names[p]: state for p, state in states if isinstance(p, Tensor)}

    def load_state_dict(self, by_name: dict[str, Any]) -> None:
        has_muon = any(isinstance(optimizer, Muon) for optimizer in self.all)
        for optimizer in self.all:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            state: dict[int | str, Any] = {
                index: {key: sharded_like(value, p) for key, value in stored.items()}
                for index, p in enumerate(parameters)
                if (stored := by_name.get(self._names[p]))
                # A parameter that has moved between Muon and AdamW starts afresh.
                if not has_muon or ("momentum" in stored) == isinstance(optimizer, Muon)
            }
            now = optimizer.state_dict()
            state |= {key: value for key, value in now["state"].items() if isinstance(key, str)}
            optimizer.load_state_dict(now | {"state": state})

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Not cached, because loading a state replaces them."""
        return [group for optimizer in self.all for group in optimizer.param_groups]


class Ema:
    """An exponential moving average of the weights, always in fp32."""

    def __init__(self, decay: float | None, model: nn.Module) -> None:
        self._decay = decay or 0.0
        named = model.named_parameters() if self._decay else ()
        self._live = {name: p for name, p in named if p.requires_grad}
        self.average = {name: p.detach().float().clone() for name, p in self._live.items()}
        self._updates = 0

    @torch.no_grad()
    def update(self) -> None:
        if self._live:
            decay = min(self._decay, self._updates / (self._updates + 9))
            live = [p.float() for p in self._live.values()]
            torch._foreach_lerp_(list(self.average.values()), live, 1 - decay)
            self._updates += 1

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates, "average": self.average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the model first: a run that had no average starts one from its weights."""
        self._updates = state["updates"] if self._live else 0
        for name, average in self.average.items():
            stored = state["average"].get(name)
            live = self._live[name].detach()
            average.copy_(live if stored is None else sharded_like(stored, average))


class SharedState:
    """Stores only the `param_groups` entries that have changed since the optimizer was built.

    The rest are settings, such as the weight decay, which a resumed run takes from its config.
    torch's state dict helpers cannot tell the two apart, and would restore both.
    """

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers
        self._built = [copy.deepcopy(_entries(each.param_groups)) for each in optimizers]

    def state_dict(self) -> dict[str, Any]:
        stored = {}
        for number, (optimizer, built) in enumerate(
            zip(self._optimizers, self._built, strict=True)
        ):
            whole = optimizer.state_dict()
            groups = zip(_entries(optimizer.param_groups), built, strict=False)
            stored[str(number)] = {
                "groups": [_changed(group, at_first) for group, at_first in groups],
                "state": {key: v for key, v in whole["state"].items() if isinstance(key, str)},
                "other": {k: v for k, v in whole.items() if k not in ("state", "param_groups")},
            }
        return stored

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, built, stored in zip(
            self._optimizers, self._built, state.values(), strict=False
        ):
            whole = optimizer.state_dict()
            for group, at_first, changed in zip(
                whole["param_groups"], built, stored["groups"], strict=False
            ):
                # A rollback also removes the entries that were added after the checkpoint.
                for key in _entries([group])[0].keys() - at_first.keys():
                    del group[key]
                group |= copy.deepcopy(at_first)
                group |= {key: _like(value, at_first.get(key)) for key, value in changed.items()}
            own = {key: value for key, value in whole["state"].items() if not isinstance(key, str)}
            states = own | stored["state"]
            optimizer.load_state_dict(whole | stored["other"] | {"state": states})


def _entries(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Objects, such as a function or a dtype, are settings."""
    return [
        {key: value for key, value in group.items() if key not in _NOT_STATE and _is_data(value)}
        for group in groups
    ]


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_data(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return value is None or isinstance(value, Tensor | np.generic | str | int | float)


def _changed(group: dict[str, Any], at_first: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in group.items()
        if key not in at_first or tensors_in([value, at_first[key]]) or value != at_first[key]
    }


def _like(value: Any, at_first: Any) -> Any:
    """A checkpoint has no tuples, and its tensors are on the CPU."""
    if isinstance(value, Tensor) and isinstance(at_first, Tensor):
        return value.to(at_first.device)
    return tuple(value) if isinstance(at_first, tuple) and isinstance(value, list) else value
