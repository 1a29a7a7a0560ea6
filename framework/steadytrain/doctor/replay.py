"""Take a step again, and leave weights, gradients, buffers and random state as they were."""

import math
import random
import sys
import textwrap
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from steadytrain.doctor.arithmetic import Arithmetic, MatmulFlops, is_fused_attention
from steadytrain.doctor.budget import Budget, OutOfBudget
from steadytrain.doctor.case import Case, Part
from steadytrain.doctor.cures import Cure, as_overrides, trying
from steadytrain.doctor.findings import Finding
from steadytrain.doctor.preservation import (
    WeightBackups,
    gradients_set_aside,
    model_kept,
    random_state,
)
from steadytrain.doctor.randomness import RandomTape
from steadytrain.doctor.trace import Tracer
from steadytrain.errors import InputError, is_out_of_memory
from steadytrain.seeding import seed_torch, start_from
from steadytrain.stability.backends import true_fp32, unfused
from steadytrain.stability.buffers import BufferSnapshot
from steadytrain.stability.nested import leaves_of, map_tensors
from steadytrain.stability.precision import DTYPES, Precision, autocast, is_emulated, widen


class NeedsOtherRanks(InputError):
    """One rank replays alone, so a collective operation would wait for the others for ever."""


@dataclass
class Outcome:
    loss_scale: float
    loss: float = 0.0
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """Unscaled. Empty if the loss is not finite, because backward is then left out."""
    norm: float = 0.0
    spoiled_buffers: list[str] = field(default_factory=list)
    tracer: Tracer | None = None
    causes: list[Finding] = field(default_factory=list)
    """If traced: what made the loss, or each gradient, non-finite. The likeliest comes first."""
    flops: MatmulFlops = field(default_factory=MatmulFlops)
    """If traced."""

    @property
    def cause(self) -> Finding | None:
        return self.causes[0] if self.causes else None

    @property
    def forward_is_finite(self) -> bool:
        return math.isfinite(self.loss) and not self.spoiled_buffers

    @property
    def is_finite(self) -> bool:
        return self.forward_is_finite and math.isfinite(self.norm)

    def errors(self, reference: "Outcome") -> tuple[float, float]:
        """Of the loss and of the whole gradient, relative."""
        loss_error = abs(self.loss - reference.loss) / (abs(reference.loss) or 1.0)
        pairs = (
            (self.gradients.get(name, 0), exact) for name, exact in reference.gradients.items()
        )
        distance = math.hypot(*(float((found - exact).norm()) for found, exact in pairs))
        return loss_error, distance / (reference.norm or 1.0)


class Replayer:
    def __init__(self, case: Case, budget: Budget, given: Cure | None = None) -> None:
        """`given` are flags that every replay has."""
        self.case, self.budget, self._given = case, budget, given or {}
        self.draws_random_numbers = False
        self.refusals: dict[str, str] = {}
        """By error, the first candidate that could not run because of it."""
        self._tape = RandomTape()

    def on(self, case: Case, given: Cure | None = None) -> "Replayer":
        """Of another step, or with other flags, from the same budget."""
        other = Replayer(case, self.budget, given or self._given)
        other.refusals = self.refusals
        return other

    def __call__(
        self,
        cure: Cure | None = None,
        *,
        rows: Sequence[int] | None = None,
        in_fp32: bool = False,
        rounded: bool = False,
        loss_scale: float = 1.0,
        traced: bool = False,
        only_compared: bool = False,
        compiled: bool = False,
    ) -> Outcome:
        """`rounded` gives an fp32 replay's matmuls the digits of the step's precision.

        Results in two precisions compare only under the same dropout. So if fused attention draws
        its own, a replay that is finite as the step ran it is taken again without that dropout.
        One that is `only_compared` leaves out the first of the two.
        Compiled parts of the model run eagerly, except in a `compiled` replay.
        """
        self.budget.spend()
        case = self.case
        emulates = is_emulated(case.device, case.precision)
        arithmetic = Arithmetic(emulates, in_fp32, DTYPES[case.precision] if rounded else None)

        def run(traced: bool, attention_dropout: bool) -> Outcome:
            outcome, self._tape.attention_dropout = Outcome(loss_scale), attention_dropout
            self._replay(cure or {}, rows, arithmetic, traced, compiled, outcome)
            return outcome

        try:
            if self._differs_by_kernel and (in_fp32 or only_compared):
                return run(traced, attention_dropout=False)
            exact = run(traced, attention_dropout=True)
            if not (self._differs_by_kernel and exact.is_finite):
                return exact
            exact.gradients.clear()
            compared = run(False, attention_dropout=False)
            return replace(compared, tracer=exact.tracer, flops=exact.flops)
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfBudget("memory") from None
            raise

    @property
    def met_attention_without_dropout(self) -> bool:
        """Then a replay with another backend draws the same random numbers."""
        return self._tape.met_attention and not self._tape.met_attention_dropout

    @property
    def _differs_by_kernel(self) -> bool:
        return self._tape.met_attention_dropout and self.case.precision != "fp32"

    def if_possible(
        self, cure: Cure | None = None, rows: list[int] | None = None, **options: Any
    ) -> Outcome | None:
        """None if the model or loss cannot run like this: on part of the batch, say, or in fp32."""
        if rows == []:
            return None
        # BatchNorm refuses a single row, but takes it twice.
        for attempt in [rows, rows * 2] if rows and len(rows) == 1 else [rows]:
            try:
                return self(cure, rows=attempt, **options)
            except OutOfBudget:
                raise
            except Exception as error:
                if rows is None and (cure or options.get("in_fp32")):
                    reason = f"{type(error).__name__}: {textwrap.shorten(str(error), 200)}"
                    self.refusals.setdefault(reason, " ".join(as_overrides(cure or {})) or "fp32")
        return None

    def _replay(
        self,
        cure: Cure,
        rows: Sequence[int] | None,
        arithmetic: Arithmetic,
        traced: bool,
        compiled: bool,
        outcome: Outcome,
    ) -> None:
        case, model = self.case, self.case.model
        with ExitStack() as stack:
            stack.enter_context(model_kept(model, case.device, arithmetic.in_fp32))
            # On CUDA's own backward thread, checkpointing would number autograd's nodes afresh.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(unfused())
            if not compiled and "torch._dynamo" in sys.modules:  # or nothing is compiled
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if arithmetic.in_fp32:
                stack.enter_context(true_fp32())
            stack.callback(self._tape.restore_generators)
            buffers, backups = BufferSnapshot(model), WeightBackups(model)
            stack.callback(buffers.restore)
            stack.callback(backups.restore)
            flags = {**self._given, **cure, "inf_check": "none"}
            stack.enter_context(trying(model, flags, case.stability)).begin_step(outcome.loss_scale)
            if traced:
                outcome.tracer = Tracer(model, arithmetic.in_fp32)
                stack.enter_context(outcome.tracer.locator.watching(sys._getframe()))
            mode = (_CompiledMode if compiled else _ReplayMode)(
                self._tape, arithmetic, backups, outcome
            )
            for part in case.parts(rows):
                self._run(part, mode, arithmetic.in_fp32, outcome)
                if not math.isfinite(outcome.loss):
                    return
            outcome.spoiled_buffers = buffers.spoiled_names()
            _collect_gradients(model, outcome)

    def _run(self, part: Part, mode: "_ReplayMode", in_fp32: bool, outcome: Outcome) -> None:
        case, tracer = self.case, outcome.tracer
        part = part._replace(batch=map_tensors(lambda t: _private_copy(t, in_fp32), part.batch))
        self._seed(part)
        self._tape.start(part)
        if tracer:
            tracer.start(part)
        before = random_state(case.device)
        precision = case.precision if case.needs_autocast and not in_fp32 else "fp32"
        with mode, autocast(case.device, precision):
            loss = case.loss(part)
        self.draws_random_numbers |= random_state(case.device) != before
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError("loss_fn(model, batch) must return a tensor that holds one number.")
        factor = case.factors[part.number] if case.factors else 1.0
        outcome.loss += factor * loss.item()
        if not math.isfinite(outcome.loss):
            outcome.causes = tracer.causes_of(loss) if tracer else []
        elif loss.requires_grad:
            share = len(part.kept) / part.size if part.kept and case.loss_is_mean else 1.0
            with gradients_set_aside(leaves_of(loss) - set(case.model.parameters())), mode:
                (widen(loss) * (outcome.loss_scale * share * factor)).backward()

    def _seed(self, part: Part) -> None:
        case = self.case
        if case.other_seed is not None:
            seed = 1000 * case.other_seed + part.number
            seed_torch(seed, case.device)
            random.seed(seed)
            np.random.seed(seed)
        elif case.seeds:
            start_from(case.seeds[part.number], case.device)


class _ReplayMode(TorchDispatchMode):
    """One mode for all the jobs, because each mode adds its overhead to every operation."""

    def __init__(
        self, tape: RandomTape, arithmetic: Arithmetic, backups: WeightBackups, outcome: Outcome
    ) -> None:
        super().__init__()
        self._tape, self._arithmetic, self._backups = tape, arithmetic, backups
        self._tracer, self._flops = outcome.tracer, outcome.flops

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("c10d", "_c10d_functional"):
            raise NeedsOtherRanks("the forward or backward pass exchanges data between ranks")
        if func._schema.is_mutable:
            self._backups.before(func, args, kwargs)
        if self._tracer is None:
            return self._call(func, args, kwargs)
        result = self._tracer.observe(self._call, func, args, kwargs)
        if torch._C._current_autograd_node() is None:
            self._flops.count(func, args, result)
        return result

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags or is_fused_attention(func):
            return self._tape.call(self._arithmetic.call, func, args, kwargs)
        return self._arithmetic.call(func, args, kwargs)


class _CompiledMode(_ReplayMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # under any other mode, torch.compile runs the model eagerly


def precision_seen(case: Case) -> Precision:
    """That of most of the step's half-precision matmuls. It takes one replay."""
    dtype = Replayer(case, Budget(1))(traced=True).flops.half_dtype
    return "fp32" if dtype is None else "fp16" if dtype == torch.float16 else "bf16"


def _private_copy(tensor: Tensor, in_fp32: bool) -> Tensor:
    """The model may write to its input, and the batch must get no gradient."""
    copy = tensor.detach().clone()
    copy = widen(copy) if in_fp32 else copy
    return copy.requires_grad_().clone() if tensor.requires_grad else copy


def _collect_gradients(model: nn.Module, outcome: Outcome) -> None:
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    outcome.gradients = {
        name: widen(g.to_dense()) / outcome.loss_scale for name, g in found.items()
    }
    outcome.norm = float(nn.utils.get_total_norm(list(outcome.gradients.values())))
    if outcome.tracer and not math.isfinite(outcome.norm):
        outcome.causes = outcome.tracer.causes_of(found)
