"""Apply the flags to any model, say what they reached, and undo them."""

import copy
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from steadytrain.errors import InputError, abridge
from steadytrain.stability import fp32_flags, scopes
from steadytrain.stability.flags import DTYPE_FLAGS, ClampBounds, Stability
from steadytrain.stability.fp32_flags import FsdpInputs, run_in_fp32
from steadytrain.stability.grad_clamp import GradClamp
from steadytrain.stability.inf_check import InfCheck
from steadytrain.stability.kernels import Uncompiled, use_attention_backend
from steadytrain.stability.layout import Parts, find_blocks, select_modules
from steadytrain.stability.precision import is_narrow
from steadytrain.stability.structure import own_flag
from steadytrain.stability.zero_infinity import ModelCtcWatch

log = logging.getLogger(__name__)

_ATTRIBUTE = "_steadytrain_guards"
APPLIED_FLAGS = {
    *DTYPE_FLAGS,
    *("zero_infinity", "fp32_modules", "grad_clamp", "grad_clamp_modules", "inf_check"),
    *("attention_backend", "disable_compile"),
}
_KINDS = {
    "fp32_residual": "residual block",
    "fp32_modulation": "conditioning layer",
    "fp32_norm": "norm",
    "fp32_modules": "module",
    "grad_clamp": "module",
    "inf_check": "module",
}
_EVERYWHERE = {
    "zero_infinity": "any CTC loss of the model's outputs",
    "attention_backend": "any scaled_dot_product_attention inside the model",
    "disable_compile": "any compiled code inside the model",
}


class _Removable(Protocol):
    def remove(self) -> None: ...


class Guards:
    """Applies the flags of a `Stability` to a model, in place. Stored weights never change.

    Call `begin_step` before each step's forward pass; it picks up changed flags.
    A flag that is off changes nothing. `str` of it says what each flag reached.
    """

    _fp32_without_autocast = False

    def __init__(self, model: nn.Module, stability: Stability) -> None:
        self._model = model
        self.stability = stability
        self.reached: dict[str, list[str]] = {}
        """For each flag that is on, the names of the modules it acts on. "" is the model."""
        self._lines: dict[str, str] = {}
        self._logged: dict[str, str] = {}
        self._handles: list[_Removable] = []
        self._attached_flags: dict[str, object] | None = None
        self._clamp: GradClamp | None = None
        self._inf_check: InfCheck | None = None
        self._ctc: ModelCtcWatch | None = None
        self._overwritten: list[tuple[object, str, Any]] = []
        self._is_replay = False
        if earlier := Guards.of(model):
            earlier._detach()
        self.begin_step()

    def __str__(self) -> str:
        return "\n".join(self._lines.values()) or "No stability flag is on."

    @staticmethod
    def of(model: nn.Module) -> "Guards | None":
        """The guards that a model has. It has one set at most: new ones replace the old."""
        return vars(model).get(_ATTRIBUTE)

    @property
    def zeroed_samples(self) -> int:
        """How many samples `zero_infinity` has left out of CTC losses."""
        return self._ctc.count if self._ctc else 0

    def begin_step(self, loss_scale: float = 1.0) -> None:
        self.loss_scale = loss_scale
        self._apply_changes()
        if self._lines != self._logged and not self._is_replay:
            self._note_new_reach()
        if self._clamp:
            self._clamp.loss_scale = loss_scale
            self._clamp.counts.clear()
        if self._inf_check:
            self._inf_check.clear()

    def clamp_counts(self) -> dict[str, Tensor]:
        """By module: how many gradient values this step clamped, and how many were infinite."""
        return dict(self._clamp.counts) if self._clamp else {}

    def first_producer(self, loss_is_finite: bool) -> str | None:
        """After a bad step, with `inf_check` on: where the first non-finite value arose."""
        return self._inf_check.first_producer(loss_is_finite) if self._inf_check else None

    def remove(self) -> None:
        """Undo everything, and with it what `stabilize` set in the model's own flags."""
        self._detach()
        self._restore_flags(0)

    def set_flags(self, values: Mapping[str, Any], holders: Iterable[object]) -> None:
        """Internal. In `stability`, and in those of the `holders` that have them."""
        before = len(self._overwritten)
        for holder in (*holders, self.stability):
            for flag in filter(partial(hasattr, holder), values):
                self._overwritten.append((holder, flag, getattr(holder, flag)))
                setattr(holder, flag, values[flag])
        try:
            self._apply_changes()
        except InputError:  # a name that matches no module leaves the earlier flags in force
            self._restore_flags(before)
            self._apply_changes()
            raise

    @contextmanager
    def flags_set(self, values: Mapping[str, Any], holders: Iterable[object]) -> Iterator[None]:
        """Internal. For one replay, which is not logged, and whose zeroed samples do not count."""
        before, counted, self._is_replay = len(self._overwritten), self.zeroed_samples, True
        try:
            self.set_flags(values, holders)
            if self._ctc:
                self._ctc.is_counting = False
            yield
        finally:
            self._restore_flags(before)
            self._apply_changes()
            self._is_replay = False
            if self._ctc:
                self._ctc.is_counting, self._ctc.count = True, counted

    def _restore_flags(self, kept: int) -> None:
        while len(self._overwritten) > kept:
            setattr(*self._overwritten.pop())

    def _apply_changes(self) -> None:
        flags = {flag: getattr(self.stability, flag) for flag in APPLIED_FLAGS}
        if flags == self._attached_flags:
            return
        counted = self.zeroed_samples
        self._detach()
        vars(self._model)[_ATTRIBUTE] = self
        try:
            self._attach()
        except BaseException:  # such as a name that matches no module
            self._detach()
            raise
        if self._ctc:
            self._ctc.count = counted
        self._attached_flags = copy.deepcopy(flags)

    def _detach(self) -> None:
        if Guards.of(self._model) is self:
            del vars(self._model)[_ATTRIBUTE]
        while self._handles:
            self._handles.pop().remove()
        self._attached_flags = self._clamp = self._inf_check = self._ctc = None
        self.reached, self._lines = {}, {}

    def _attach(self) -> None:
        model, flags = self._model, self.stability
        self._names = {module: name for name, module in model.named_modules()}
        self._attach_dtypes()
        if flags.attention_backend:
            self._handles += use_attention_backend(model, flags.attention_backend)
            self._note("attention_backend", [model])
        if flags.disable_compile:
            self._handles.append(Uncompiled(model))
            self._note("disable_compile", [model])
        if flags.zero_infinity:
            self._attach_ctc()
            self._note("zero_infinity", [model])
        # Before the clamp, so that it sees gradients as the clamp leaves them.
        if flags.inf_check != "none":
            self._inf_check = InfCheck(model)
            self._handles += self._inf_check.attach()
            self._note("inf_check", model.modules())
        if flags.grad_clamp_modules is None:
            clamped = {"": model} | find_blocks(model)
        else:
            clamped = select_modules(
                model, flags.grad_clamp_modules, "stability.grad_clamp_modules"
            )
        if flags.grad_clamp is not None:
            self._clamp = GradClamp(ClampBounds.parse(flags.grad_clamp))
            for name, module in clamped.items():
                self._handles += self._clamp.attach(name, module)
            self._note("grad_clamp", clamped.values())

    def _attach_dtypes(self) -> None:
        """Each wrapper goes around the earlier ones on its module."""
        model, flags = self._model, self.stability
        chosen = select_modules(model, flags.fp32_modules, "stability.fp32_modules").values()
        is_any_on = bool(chosen) or any(getattr(flags, flag) for flag in DTYPE_FLAGS)
        has_narrow_weights = any(map(is_narrow, model.parameters()))
        if not (is_any_on or (self._fp32_without_autocast and has_narrow_weights)):
            return
        parts, patches = Parts(model), scopes.suit_recurrent_layers(model)
        blocks = parts.blocks if flags.fp32_residual else []
        wide = [*blocks, *(part for module in chosen for part in module.modules())]
        self._handles += [*patches, FsdpInputs(model, wide)]
        before = len(self._handles)
        if flags.fp32_residual:
            self._handles += fp32_flags.widen_streams(blocks)
            self._note("fp32_residual", blocks)
        if flags.fp32_modulation:
            self._handles += fp32_flags.widen_conditioning(parts)
            undecided = parts.possible_conditioning
            self._note("fp32_modulation", [*parts.conditioning, *undecided], len(undecided))
        if flags.fp32_norm:
            self._handles += fp32_flags.widen_norms(parts.norms)
            self._note("fp32_norm", parts.norms)
        if chosen:
            self._handles += run_in_fp32(chosen)
            self._note("fp32_modules", chosen)
        if has_narrow_weights or len(self._handles) > before:
            self._handles += scopes.open_scopes(model, blocks, self._fp32_without_autocast)

    def _attach_ctc(self) -> None:
        self._ctc = ModelCtcWatch(self._model)
        self._handles.append(self._ctc)

    def _note(self, flag: str, modules: Iterable[nn.Module], undecided: int = 0) -> None:
        found = set(modules)
        for module in self._names:
            if own_flag(module) == flag and getattr(module.stability, flag):
                found.add(module)
        self.reached[flag] = [name for module, name in self._names.items() if module in found]
        self._lines[flag] = describe_reach(flag, self.reached[flag], undecided)

    def _note_new_reach(self) -> None:
        self.log_reach()

    def log_reach(self) -> None:
        """Internal. What is new since the last call."""
        for flag, line in self._lines.items():
            if line != self._logged.get(flag):
                is_in_vain = not self.reached[flag] and self._was_asked_for(flag)
                log.log(logging.WARNING if is_in_vain else logging.INFO, "%s", line)
        self._logged = dict(self._lines)

    def _was_asked_for(self, flag: str) -> bool:
        return flag in self.stability.model_fields_set


class RunGuards(Guards):
    """The flags as a recipe gets them. Frozen weights of any dtype run at the run's precision."""

    _fp32_without_autocast = True

    def _attach_ctc(self) -> None:
        """The recipe's loss does this job, and knows the samples."""

    def _note_new_reach(self) -> None:
        """The run logs it. It has copies of the model, and ranks, that would each say the same."""

    def _was_asked_for(self, flag: str) -> bool:
        return False  # they are on by default, and few models have work for them all


def describe_reach(flag: str, names: Sequence[str], undecided: int = 0) -> str:
    """`undecided` counts the named layers for which it depends on each call's input."""
    if flag in _EVERYWHERE:
        return f"stability.{flag} reaches {_EVERYWHERE[flag]}"
    kind = _KINDS[flag]
    if not names:
        return f"stability.{flag} reaches nothing: no {kind} was found in the model"
    globs = (re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "the model" for name in names)
    where = abridge(dict.fromkeys(globs), 3)
    line = f"stability.{flag} reaches {len(names):,} {kind}{'s' * (len(names) > 1)} ({where})"
    return line + f", {undecided} of them only if given one vector per sample" * bool(undecided)
