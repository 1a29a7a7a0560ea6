"""Take a step again, and leave weights, gradients, buffers and random state as they were."""

import copy
import math
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from steadytrain._util.seeding import seed_all, start_from
from steadytrain._util.tensors import leaves_of, map_tensors
from steadytrain.doctor.budget import Budget, OutOfBudget
from steadytrain.doctor.replay import tensors
from steadytrain.doctor.replay.arithmetic import Arithmetic, is_fused_attention
from steadytrain.doctor.replay.case import CUTS, Case, Cut, Part
from steadytrain.doctor.replay.outcome import Outcome
from steadytrain.doctor.replay.preservation import (
    RandomTape,
    WeightBackups,
    gradients_set_aside,
    model_kept,
    needed_wide,
    random_state,
)
from steadytrain.doctor.replay.sites import error_place, recording, source_line
from steadytrain.doctor.replay.trace import Tracer
from steadytrain.doctor.report import Origin
from steadytrain.errors import InputError, SteadytrainError, is_out_of_memory, shortened
from steadytrain.stability.buffers import BufferSnapshot
from steadytrain.stability.cures import Cure, as_overrides, trying
from steadytrain.stability.kernels import true_fp32
from steadytrain.stability.precision import DTYPES, autocast, unfused, widen

_aten = torch.ops.aten
_CTC_LOSSES = {_aten._ctc_loss, _aten._cudnn_ctc_loss}
_CHOICES = {_aten.topk, _aten.argmax, _aten.sort, _aten.multinomial}
_LOG_SUM_TOLERANCE = 0.1  # bf16 log-probabilities of thousands of classes are within 0.03


class ReplayMode(TorchDispatchMode):
    """One mode for all the jobs, because each mode adds its overhead to every operation."""

    def __init__(
        self, tape: RandomTape, arithmetic: Arithmetic, backups: WeightBackups, outcome: Outcome
    ) -> None:
        super().__init__()
        self._tape, self._arithmetic, self._backups = tape, arithmetic, backups
        self._outcome, self._tracer = outcome, outcome.tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("c10d", "_c10d_functional"):
            raise NeedsOtherRanks("the forward or backward pass exchanges data between ranks")
        if func._schema.is_mutable:
            self._backups.before(func, args, kwargs)
        if self._tracer:
            result = self._tracer.observe(self._call, func, args, kwargs)
        else:
            result = self._call(func, args, kwargs)
        if not func.is_view and torch._C._current_autograd_node() is None:
            self._note_forward(func, args, result)
        return result

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags or is_fused_attention(func):
            return self._tape.call(self._arithmetic.call, func, args, kwargs)
        return self._arithmetic.call(func, args, kwargs)

    def _note_forward(self, func: Any, args: Any, result: Any) -> None:
        outcome, packet = self._outcome, func.overloadpacket
        outcome.flops.count(func, args, result)
        outcome.is_routed |= packet in _CHOICES
        if packet in _CTC_LOSSES and (total := _probability_sum(args[0], args[2])) is not None:
            summary = tensors.summary(args[0])
            origin = Origin("forward", None, packet.__name__, source_line(), inputs=(summary,))
            outcome.unnormalised_ctc = origin, total


class Replayer:
    def __init__(self, case: Case, budget: Budget, given: Cure | None = None) -> None:
        """`given` are flags that every replay has."""
        self.case, self.budget, self._given = case, budget, given or {}
        self.draws_random_numbers = False
        self.refusals: dict[str, str] = {}
        """By error, the first candidate that could not run because of it."""
        self._errors_of_nan: set[str] = set()
        self._tape, self._cuts = RandomTape(case.other_seed), list(CUTS)

    def on(self, case: Case, given: Cure | None = None) -> "Replayer":
        """Of another step, or with other flags, from the same budget."""
        other = Replayer(case, self.budget, given or self._given)
        other.refusals, other._errors_of_nan = self.refusals, self._errors_of_nan
        other._cuts = self._cuts
        return other

    def aside(self) -> "Replayer":
        """For a made-up step, whose failure to run says nothing of the real one."""
        other = copy.copy(self)
        other.refusals = {}
        return other

    def __call__(
        self,
        cure: Cure | None = None,
        *,
        rows: Sequence[int] | None = None,
        cut: Cut = CUTS[0],
        in_fp32: bool = False,
        rounded: bool = False,
        loss_scale: float = 1.0,
        traced: bool = False,
        compared: bool = False,
        untouched: bool = False,
    ) -> Outcome:
        """`rounded` gives an fp32 replay's matmuls the digits of the step's precision.

        One that is `traced` or `compared` keeps a sample of each module's output.
        Results in two precisions compare only under the same dropout. So if fused attention draws
        its own, a replay that is finite as the step ran it is taken again without that dropout.
        Compiled code runs eagerly, and fused layers unfused, except in an `untouched` replay.
        """
        self.budget.spend()
        case, is_whole_step = self.case, rows is None and not (cure or in_fp32)
        arithmetic = Arithmetic(case.device, in_fp32, DTYPES[case.precision] if rounded else None)

        def run(traced: bool, attention_dropout: bool, records: bool) -> Outcome:
            outcome, self._tape.attention_dropout = Outcome(loss_scale), attention_dropout
            outcome.tracer = Tracer(case.model, in_fp32) if traced else None
            try:
                self._replay(outcome, arithmetic, cure, case.parts(rows, cut), records, untouched)
            except Exception as error:
                if is_out_of_memory(error):
                    raise OutOfBudget("memory") from None
                if in_fp32 and rows is None and not case.checks_dtypes:
                    case.checks_dtypes = True
                    return run(traced, attention_dropout, records)
                is_known = error_place(error) in self._errors_of_nan
                if not (is_known or (is_whole_step and self.is_caused_by_nan(error))):
                    raise
                outcome.loss, outcome.error = math.nan, shortened(error)
                outcome.causes = outcome.tracer.latest_causes() if outcome.tracer else []
            return outcome

        records = traced or compared
        if self._differs_by_kernel and in_fp32:
            return run(traced, False, records)
        exact = run(traced, True, records)
        if is_whole_step:
            case.note_dtypes([*exact.flops.half_dtypes, *(f.dtype for f in exact.causes)])
        if untouched or not (self._differs_by_kernel and exact.is_finite):
            return exact
        exact.gradients.clear()
        return replace(run(False, False, records), tracer=exact.tracer, flops=exact.flops)

    def is_caused_by_nan(self, error: Exception) -> bool:
        """Whether the step raises it after meeting a non-finite value, and not without that."""
        if isinstance(error, SteadytrainError) or is_out_of_memory(error):
            return False
        case, place = self.case, error_place(error)

        def recurs(tracer: Tracer | None, keeps_finite: bool) -> bool:
            self.budget.spend()
            arithmetic = Arithmetic(case.device, keeps_finite=keeps_finite)
            try:
                self._replay(Outcome(case.loss_scale, tracer=tracer), arithmetic, {}, case.parts())
            except Exception as again:
                return error_place(again) == place
            return False

        tracer = Tracer(case.model, False)
        if recurs(tracer, False) and tracer.latest_causes() and not recurs(None, True):
            self._errors_of_nan.add(place)
        return place in self._errors_of_nan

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
        cuts = [cut for cut in self._cuts if self.case.allows(cut)] if rows else [CUTS[0]]
        for cut in [options.pop("cut")] if "cut" in options else cuts:
            try:
                outcome = self(cure, rows=rows, cut=cut, **options)
            except OutOfBudget:
                raise
            except Exception as error:
                if rows is None and (cure or options.get("in_fp32")):
                    candidate = " ".join(as_overrides(cure or {})) or "fp32"
                    self.refusals.setdefault(shortened(error), candidate)
            else:
                self._cuts.sort(key=lambda other: bool(rows) and other != cut)  # it comes first now
                return outcome
        return None

    def _replay(
        self,
        outcome: Outcome,
        arithmetic: Arithmetic,
        cure: Cure | None,
        parts: Iterable[Part],
        records: bool = False,
        untouched: bool = False,
    ) -> None:
        case, model = self.case, self.case.model
        with ExitStack() as stack:
            widened = needed_wide(model, case.checks_dtypes) if arithmetic.in_fp32 else ()
            stack.enter_context(model_kept(model, case.device, widened))
            # On CUDA's own backward thread, checkpointing would number autograd's nodes afresh.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if not untouched:
                stack.enter_context(unfused())
                if "torch._dynamo" in sys.modules:  # or nothing is compiled
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
            if arithmetic.in_fp32:
                stack.enter_context(true_fp32())
            stack.callback(self._tape.restore_generators)
            buffers, backups = BufferSnapshot(model), WeightBackups(model)
            stack.callback(buffers.restore)
            stack.callback(backups.restore)
            flags = {**self._given, **(cure or {}), "inf_check": "none"}
            stack.enter_context(trying(model, flags, case.stability)).begin_step(outcome.loss_scale)
            if records:
                stack.enter_context(recording(model, outcome.outputs))
            if outcome.tracer:
                stack.enter_context(outcome.tracer.locator.watching(sys._getframe()))
            mode = CompiledMode if untouched else ReplayMode
            for part in parts:
                self._run(part, mode(self._tape, arithmetic, backups, outcome), arithmetic, outcome)
                if not math.isfinite(outcome.loss):
                    return
            outcome.spoiled_buffers = buffers.spoiled_names()
            _collect_gradients(model, outcome)

    def _run(self, part: Part, mode: ReplayMode, arithmetic: Arithmetic, outcome: Outcome) -> None:
        case, tracer, in_fp32 = self.case, outcome.tracer, arithmetic.in_fp32
        part = part._replace(batch=map_tensors(lambda t: _private_copy(t, in_fp32), part.batch))
        self._seed(part)
        self._tape.start(part)
        if tracer:
            tracer.start(part)
        before = random_state(case.device)
        try:
            with mode, autocast(case.device, "fp32" if in_fp32 else case.autocast):
                loss = case.loss(part)
        finally:
            has_drawn = self._tape.met_generator or random_state(case.device) != before
            self.draws_random_numbers |= has_drawn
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
            seed_all(1000 * case.other_seed + part.number, case.device)
        elif part.number < len(case.seeds or ()):  # a step that raised did not reach the rest
            assert case.seeds
            start_from(case.seeds[part.number], case.device)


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


class NeedsOtherRanks(InputError):
    """One rank replays alone, so a collective operation would wait for the others for ever."""


class CompiledMode(ReplayMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # under any other mode, torch.compile runs the model eagerly


def _probability_sum(log_probs: Tensor, frames: Any) -> float | None:
    """That of a typical frame, unless it is 1. Padding may hold anything."""
    log_sums = log_probs.detach().float().logsumexp(-1).cpu()
    log_sums = log_sums[torch.arange(len(log_sums))[:, None] < torch.as_tensor(frames).cpu()]
    is_off = log_sums.abs().nanmean() > _LOG_SUM_TOLERANCE
    return float(log_sums.nanmedian().exp()) if is_off else None
