"""Find trainable parameters that would never learn, though the step is finite."""

import re
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from steadytrain.doctor.cures.trial import other_steps
from steadytrain.doctor.replay.outcome import Outcome
from steadytrain.doctor.replay.replayer import Replayer
from steadytrain.doctor.replay.sites import hookable_modules
from steadytrain.doctor.report import Cause, Origin, Report
from steadytrain.errors import abridge
from steadytrain.stability.precision import eval_mode

Reason = Literal["checkpointed", "no_grad", "all_zero", "detached", "not_called"]

_MOST_REPLAYS = 5
_ZEROS_OF_AN_INITIALISATION = 0.1  # the least share of a tensor's values
_FIRST_STEP = 0.02
_SIGNIFICANT = 0.01  # of the whole gradient's norm; some biases have a gradient of only rounding
_REASONS: dict[Reason, tuple[str, str]] = {  # the evidence, and the advice
    "checkpointed": (
        "They run under reentrant activation checkpointing, with no input that needs a gradient.",
        "Checkpoint with use_reentrant=False, or make those blocks' input require a gradient.",
    ),
    "no_grad": (
        "They run with gradients turned off.",
        "Remove the torch.no_grad() around them, or freeze them with requires_grad_(False).",
    ),
    "all_zero": (
        "Their gradient is all zero, and no zero initialisation explains that.",
        "Look after them for a factor or mask of zero, a saturated clamp or activation, rounding, "
        "or two layers in a row that both start at zero.",
    ),
    "detached": (
        "They run, but no gradient leads back to them from the loss.",
        "Look for a detach(), item() or argmax after them. If nothing needs them, freeze them.",
    ),
    "not_called": (
        "The step does not call their modules.",
        "Check that they are wired in. If other batches use them, this is no fault; if nothing "
        "does, freeze them.",
    ),
}


def missing_gradients(
    replay: Replayer, outcome: Outcome, trained: Collection[str]
) -> Report | None:
    """`outcome` is in fp32 if the step can be, so that underflow has no part in this."""
    search = _Search(replay, outcome, trained)
    if not (search.dead and (reasons := search.run())):
        return None
    reason = next(reason for reason in _REASONS if reason in reasons.values())
    names = sorted(reasons, key=lambda name: reasons[name] != reason)
    evidence, advice = _REASONS[reason]
    if others := [name for name in names if reasons[name] != reason]:
        evidence += f" That does not explain {abridge(others, 2)}."
    explanation = f"no gradient reaches {_listed(names, trained)}. {evidence}"
    return _report("no_gradient", names, explanation, advice)


def underflowed_gradients(
    outcome: Outcome, reference: Outcome, trained: Collection[str]
) -> Report | None:
    """Those that are all zero in fp16, and matter in fp32."""
    alive = _with_gradient(outcome)
    lost = {n: g for n, g in reference.gradients.items() if n in trained and n not in alive}
    names = [name for name, g in lost.items() if g.norm() > _SIGNIFICANT * reference.norm]
    if not names:
        return None
    explanation = (
        f"no gradient reaches {_listed(names, trained)}. It is all zero in fp16 at a loss scale of "
        f"{outcome.loss_scale:,.0f}, and not in fp32."
    )
    return _report("fp16_underflow", names, explanation, "Use a higher loss scale, or bf16.")


class _Search:
    """Acquits parameters, by replays under other draws and with zeros moved as training would."""

    def __init__(self, replay: Replayer, first: Outcome, trained: Collection[str]) -> None:
        self._replay, self._first, self._model = replay, first, replay.case.model
        self._trained = {n: p for n, p in self._model.named_parameters() if n in trained}
        alive = _with_gradient(first)
        self.dead = [name for name, p in self._trained.items() if name not in alive and p.numel()]
        self._in_graph, self._unmoved = set(first.gradients), set(self._trained)
        self._calls: dict[str, Reason] = {}

    def run(self) -> dict[str, Reason]:
        with ExitStack() as undo:
            undo.enter_context(self._watching_calls())
            is_settled = self._replay_until_settled(undo)
            for other in other_steps(self._replay)[1]:
                if self.dead and (outcome := other.if_possible()):
                    self._acquit(outcome)
        reasons = {name: self._reason(name) for name in self.dead}
        return {
            name: reason
            for name, reason in reasons.items()
            if (is_settled or reason != "all_zero") and not self._is_chosen_by_batch(name, reason)
        }

    def _replay_until_settled(self, undo: ExitStack) -> bool:
        """False if the replays ended while there were still zeros to move.

        A replay is idle if no zero was moved for it, so that only its random draws are new.
        """
        replay, outcome, idle = self._replay, self._first, 0
        for number in range(_MOST_REPLAYS):
            has_moved = self._move_zeros(outcome.gradients, undo)
            is_idle = number and not has_moved
            if not self.dead or (is_idle and (idle == 2 or not replay.draws_random_numbers)):
                return True
            # Eval mode turns off LayerDrop and stochastic depth, but often checkpointing too.
            is_eval, before = bool(is_idle and not idle), len(self.dead)
            other = replay.on(replace(replay.case, other_seed=number)).aside()
            with eval_mode(self._model) if is_eval else ExitStack():
                found = other.if_possible(in_fp32=True) or other.if_possible()
            if found and found.is_finite:
                self._acquit(outcome := found, is_eval)
            elif has_moved:
                return False
            idle += bool(is_idle and (is_eval or len(self.dead) == before))
        return not self._move_zeros(outcome.gradients, undo)

    def _acquit(self, outcome: Outcome, is_eval: bool = False) -> None:
        alive = _with_gradient(outcome)
        kept = ("checkpointed", "no_grad", "detached") if is_eval else ()
        self.dead = [n for n in self.dead if n not in alive or self._reason(n) in kept]
        if not is_eval:
            self._in_graph |= outcome.gradients.keys()

    def _move_zeros(self, gradients: Mapping[str, Tensor], undo: ExitStack) -> bool:
        """Only those with a gradient: two zero layers in a row stay at zero in training too."""
        has_moved = False
        for name in sorted(self._unmoved.intersection(gradients).difference(self.dead)):
            self._unmoved.remove(name)
            parameter = self._trained[name]
            data, is_zero = parameter.data, parameter.data == 0
            if is_zero.sum() > _ZEROS_OF_AN_INITIALISATION * data.numel():
                undo.callback(setattr, parameter, "data", data)
                step = _FIRST_STEP * gradients[name].sgn() * is_zero
                parameter.data, has_moved = data - step.to(data), True
        return has_moved

    def _reason(self, name: str) -> Reason:
        return "all_zero" if name in self._in_graph else self._calls.get(_owner(name), "not_called")

    def _is_chosen_by_batch(self, name: str, reason: Reason) -> bool:
        """An expert that no token was routed to, or a mask or null token that none was given."""
        is_unused = reason in ("all_zero", "not_called")
        if is_unused and self._first.is_routed:
            siblings = (other for other in self._trained if _unnumbered(other) == _unnumbered(name))
            if any(other not in self.dead for other in siblings):
                return True
        # A token is a vector beside other modules. Weight norm gives a plain layer some too.
        owner = self._model.get_submodule(_owner(name).partition(".parametrizations")[0])
        is_layer = dict(owner.named_children()).keys() <= {"parametrizations"}
        is_token = self._trained[name].squeeze().ndim == 1 and not is_layer
        return is_token and (reason == "all_zero" or self._replay.draws_random_numbers)

    @contextmanager
    def _watching_calls(self) -> Iterator[None]:
        def note(name: str, module: nn.Module, args: Any) -> None:
            if self._model.training != was_training:  # it is a replay in eval mode
                return
            if torch.is_grad_enabled():
                self._calls[name] = "detached"
            elif name not in self._calls:
                files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
                is_recomputed = any(file.endswith("checkpoint.py") for file in files)
                self._calls[name] = "checkpointed" if is_recomputed else "no_grad"

        owners, was_training = set(map(_owner, self.dead)), self._model.training
        with ExitStack() as hooks:
            for name, module in hookable_modules(self._model):
                if name in owners:
                    hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
            yield


def _with_gradient(outcome: Outcome) -> set[str]:
    return {name for name, gradient in outcome.gradients.items() if gradient.any()}


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _unnumbered(name: str) -> str:
    """Without the last index, as that of an expert. The number in `w1.weight` is not one."""
    outer = re.sub(r"\.[^.\d]+\d+\.(weight|bias)$", "", name)
    return re.sub(r"\d+(?=\D*$)", "", outer)


def _listed(names: list[str], trained: Collection[str]) -> str:
    return f"{len(names)} of the {len(trained)} trainable parameters: {abridge(names, 3)}"


def _report(cause: Cause, names: list[str], explanation: str, advice: str) -> Report:
    origin = Origin("backward", _owner(names[0]), tensor=names[0])
    return Report(cause, origin, explanation=explanation, advice=advice, parameters=names)
