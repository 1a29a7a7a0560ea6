"""An optimizer's state that belongs to no one parameter, such as Prodigy's step size."""

import copy
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from steadytrain._util.tensors import tensors_in

_NOT_STATE = ("params", "param_names", "lr")  # the schedule sets the learning rate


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
