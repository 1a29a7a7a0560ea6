"""Try one update on a copy of the optimizer and its weights."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain._util.seeding import random_state_kept
from steadytrain._util.tensors import map_tensors
from steadytrain.doctor.replay import tensors
from steadytrain.doctor.report import Cause, Origin, Report
from steadytrain.errors import InputError, abridge
from steadytrain.stability.precision import is_narrow, main_device, widen

_MOSTLY = 0.5  # of the values that have a gradient
_TOO_FAR = 10  # times the largest change that the update makes in fp32
_UPDATES_TO_ACCUMULATE = 1000
MASTER_WEIGHTS = (
    "Keep trainable weights in fp32 (p.data = p.data.float(), before the optimizer's first step) "
    "and use autocast, or use an optimizer with fp32 master weights. Frozen weights may stay."
)


def checked_optimizers(given: Any) -> list[Any]:
    found = list(given) if isinstance(given, list | tuple) else [given]
    if not (found and all(hasattr(each, "param_groups") for each in found)):
        raise InputError(
            f"The optimizer is a {type(given).__name__}. Give a torch optimizer, or a list of them."
        )
    return found


def held_by(optimizers: Any, model: nn.Module) -> list[str]:
    """The names of the trainable parameters that these update, or of all if there are none."""
    held = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    named = model.named_parameters()
    return [name for name, p in named if p.requires_grad and (p in held or not optimizers)]


def bad_update(optimizer: Any, model: nn.Module, gradients: Mapping[str, Tensor]) -> Report | None:
    """`gradients` are by name, finite and unscaled."""
    while hasattr(optimizer, "optimizer"):  # a host's wrapper, which would step its scaler
        optimizer = optimizer.optimizer
    named = dict(model.named_parameters())
    weights = {name: named[name] for name in held_by([optimizer], model) if name in gradients}
    if not weights:
        return None
    with random_state_kept(main_device(weights.values())):  # some round stochastically
        trial = _Copy(optimizer, weights, gradients)
        if names := [name for name in weights if not trial.is_finite(name)]:
            return _overflow(trial, names, "makes weights or their optimizer state non-finite")
        if names := _moved_too_far(trial, optimizer, gradients):
            change = f"moves weights over {_TOO_FAR} times as far as it does in fp32"
            return _overflow(trial, names, change)
        return _rounds_away(trial)


class _Copy:
    """Of an optimizer and its parameters, after one update."""

    def __init__(
        self,
        optimizer: Any,
        weights: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        in_fp32: bool = False,
    ) -> None:
        self.before, self.kind = weights, type(optimizer).__name__
        # Not a deep copy of the whole: that drops a subclass's attributes. A scheduler's `step` and
        # the user's hooks would act on the original.
        kept = {k: v for k, v in vars(optimizer).items() if k != "step" and "_hooks" not in k}
        self._optimizer, copies = object.__new__(type(optimizer)), dict[int, Any]()
        copies[id(optimizer)] = self._optimizer
        vars(self._optimizer).update(copy.deepcopy(kept, copies))
        vars(self._optimizer).update({k: {} for k in vars(optimizer) if "_hooks" in k})
        self.after: dict[str, Tensor] = {name: copies[id(p)] for name, p in weights.items()}
        for group in self._optimizer.param_groups:
            if "initial_lr" in group:  # a warm-up would make the first updates round away
                group["lr"] = max(group["lr"], group["initial_lr"])
            for parameter in group["params"]:
                parameter.grad = None
        for name, parameter in self.after.items():
            if in_fp32:
                parameter.data, state = widen(parameter.data), self._optimizer.state
                state[parameter] = map_tensors(widen, state[parameter])
            gradient = gradients[name].to(parameter.dtype, copy=True)
            is_sparse = isinstance(optimizer, torch.optim.SparseAdam)
            parameter.grad = gradient.to_sparse(1) if is_sparse else gradient
        self.has_gradient = {name: gradients[name] != 0 for name in weights}
        self._optimizer.step()

    def is_finite(self, name: str) -> bool:
        held = self.after[name], self._optimizer.state.get(self.after[name])
        was_finite = tensors.is_finite(self.before[name]) if self.before[name].numel() else False
        return not was_finite or all(map(tensors.is_finite, tensors.float_tensors(held)))

    def largest_change(self, name: str) -> float:
        return float((widen(self.after[name]) - widen(self.before[name])).detach().abs().max())

    def unchanged_share(self, name: str) -> float:
        expected = self.has_gradient[name]
        unchanged = (self.after[name] == self.before[name]) & expected
        return int(unchanged.sum()) / max(int(expected.sum()), 1)

    def group(self, name: str) -> dict[str, Any]:
        groups = self._optimizer.param_groups
        return next(g for g in groups if any(p is self.after[name] for p in g["params"]))

    def accumulates(self, name: str) -> bool:
        """Whether further updates move it, as with master weights or compensated summation."""
        if type(self._optimizer).__module__.startswith("torch.optim"):
            return False
        for other, parameter in self.after.items():
            parameter.grad = parameter.grad if other == name else None
        for _ in range(_UPDATES_TO_ACCUMULATE):
            self._optimizer.step()
            if self.unchanged_share(name) <= _MOSTLY:
                return True
        return False


def _moved_too_far(trial: _Copy, optimizer: Any, gradients: Mapping[str, Tensor]) -> list[str]:
    """As when Adam's second moment underflows in fp16, and its first does not."""
    names = [name for name, p in trial.before.items() if p.dtype == torch.float16 and p.numel()]
    if not (names and type(optimizer).__module__.startswith("torch.optim")):
        return []
    exact = _Copy(optimizer, trial.before, gradients, in_fp32=True)
    return [n for n in names if trial.largest_change(n) > _TOO_FAR * exact.largest_change(n)]


def _overflow(trial: _Copy, names: list[str], change: str) -> Report:
    group, dtype = trial.group(names[0]), trial.before[names[0]].dtype
    explanation = f"one update of {trial.kind} {change}: {abridge(names, 3)}."
    if dtype == torch.float16:
        explanation += " They are in fp16, where a small epsilon or squared gradient is zero."
        advice = MASTER_WEIGHTS
    elif group.get("eps") == 0:
        advice = "Give the optimizer an eps above 0."
    else:
        advice = f"Lower the learning rate, which is {float(group['lr']):g}, or clip the gradient."
    return _report("update_overflow", trial, names, explanation, advice)


def _rounds_away(trial: _Copy) -> Report | None:
    narrow = [n for n, p in trial.before.items() if is_narrow(p) and trial.group(n).get("lr") != 0]
    shares = {name: trial.unchanged_share(name) for name in narrow}
    names = sorted((n for n in narrow if shares[n] > _MOSTLY), key=lambda name: -shares[name])
    if not names or trial.accumulates(names[0]):
        return None
    dtype = str(trial.before[names[0]].dtype).removeprefix("torch.")
    explanation = (
        f"an update of {trial.kind} is too small for {dtype} to hold. It leaves most values "
        f"unchanged in {len(names)} of the {len(trial.before)} parameters that have a gradient: "
        f"{abridge(names, 3)}."
    )
    return _report("update_rounds_away", trial, names, explanation, MASTER_WEIGHTS)


def _report(cause: Cause, trial: _Copy, names: list[str], explanation: str, advice: str) -> Report:
    name = names[0]
    before = (tensors.summary(trial.before[name]),)
    after = tensors.summary(trial.after[name])
    origin = Origin("update", name.rpartition(".")[0], tensor=name, inputs=before, output=after)
    return Report(cause, origin, explanation=explanation, advice=advice, parameters=names)
