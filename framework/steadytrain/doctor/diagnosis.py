"""From a step to a report."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.doctor.budget import MAX_REPLAYS, Budget, OutOfBudget, Resource
from steadytrain.doctor.causes import wording
from steadytrain.doctor.causes.isolation import (
    Culprits,
    Isolator,
    constant_fields,
    corrupt_input,
    recognise_lists,
)
from steadytrain.doctor.causes.wording import NOT_AGAIN
from steadytrain.doctor.cures import containment
from steadytrain.doctor.cures.containment import contain
from steadytrain.doctor.cures.search import PrecisionProof
from steadytrain.doctor.cures.trial import Trial
from steadytrain.doctor.probes.silent_faults import SilentFaults
from steadytrain.doctor.probes.updates import checked_optimizers, held_by
from steadytrain.doctor.replay.case import Case
from steadytrain.doctor.replay.outcome import Outcome
from steadytrain.doctor.replay.replayer import Replayer
from steadytrain.doctor.replay.tensors import summary
from steadytrain.doctor.replay.trace import Finding
from steadytrain.doctor.report import Cause, Origin, Report
from steadytrain.errors import InputError, suggest
from steadytrain.stability.cures import Proven, as_overrides, parse_overrides
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import DTYPES, Precision

# Operations that are undefined at zero, and that overflow only there.
_SINGULAR = {
    *("div", "div_", "reciprocal", "rsqrt", "sqrt"),
    *("log", "log2", "log10", "linalg_vector_norm"),
}
_HUGE = 1e6  # with inputs like this, any operation has probably overflowed inside
_MOST_BATCHES, _REPLAYS_PER_BATCH = 100, 10


class Diagnosis:
    def __init__(self, case: Case, max_replays: int) -> None:
        self._case = case
        self._replay = Replayer(case, Budget(max_replays, case.deadline))
        self._report, self._is_finite = Report(), False

    @cached_property
    def _first(self) -> Outcome:
        return self._replay(loss_scale=self._case.loss_scale, traced=True)

    @property
    def replays(self) -> int:
        return self._replay.budget.spent

    def signature(self) -> str:
        """What tells one fault from another, at the cost of a single replay."""
        try:
            if self._first.is_finite:
                return "compiled" if self._case.fails_only_compiled else "finite"
        except OutOfBudget as error:
            return f"out of {error.resource}"
        return self._first.cause.place if self._first.cause else _untraced(self._first)[0]

    def report(self) -> Report:
        """Of a step that no loop has taken."""
        return self._reported(self._examine_new)

    def report_failure(self) -> Report:
        """Of a step that was not finite in its loop."""
        return self._reported(self._examine_failure)

    def report_silent_faults(self) -> Report:
        """Of a step that was finite in its loop."""
        return self._reported(self._examine_passed)

    def confirms(self, cure: list[str]) -> bool:
        """Whether a cure that was proven on an earlier step is one for this step too."""
        flags, case = parse_overrides(cure), self._case
        try:
            if flags.keys() & {"attention_backend", "disable_compile"}:
                return containment.prove(self._replay, flags) is not None
            trial = Trial.of(self._replay) if case.precision != "fp32" else None
            if trial is None:  # the cure only contains the fault
                outcome = self._replay.if_possible(flags)
                return bool(outcome and outcome.is_finite)
            outcome = trial.attempt(flags, case.loss_scale)
            return bool(outcome and trial.is_right(outcome))
        except OutOfBudget:
            return False

    def _reported(self, examine: Callable[[], None]) -> Report:
        report = self._report
        try:
            examine()
        except OutOfBudget as error:
            self._conclude_early(error.resource)
        if (first := vars(self).get("_first")) and first.error:
            report.explanation += f" The step then raised {first.error}"
        report.advice = report.advice or wording.for_report(report, self._case)
        refusals = self._replay.refusals.items()
        report.could_not_run = [f"{what} could not run: {why}" for why, what in refusals]
        report.replays = self.replays
        return report

    def _conclude_early(self, resource: Resource) -> None:
        report, first = self._report, vars(self).get("_first")
        if report.cause is None and self._is_finite:
            report.explanation = "The step is finite."
        elif report.cause is None and first is None:
            self._conclude("unknown")
            report.explanation = "the step could not be replayed."
        elif report.cause is None:
            self._conclude("unknown", first.cause.origin if first and first.cause else None)
        report.ran_out_of, report.advice = resource, wording.RAN_OUT[resource]

    def _examine_new(self) -> None:
        if not self._is_finite_untouched():
            return self._examine_non_finite(is_repeated=True)
        self._examine_passed()
        if not self._is_finite:  # compiled code may keep more digits, or draw other numbers
            self._examine_non_finite(is_repeated=False)
            self._report.explanation += " " + wording.FINITE_UNTOUCHED
        return None

    def _examine_failure(self) -> None:
        self._examine_non_finite(is_repeated=False)

    def _examine_passed(self) -> None:
        outcome = self._replay(loss_scale=self._case.loss_scale, compared=True)
        if not outcome.is_finite:
            return None
        self._is_finite, faults, report = True, SilentFaults(self._replay, outcome), self._report
        if origin := faults.unused_nan():
            return self._conclude("non_finite_weights", origin)
        report.explanation = wording.HEALTHY
        self._compare_with_fp32(faults)
        for found in faults.others(precision_is_right=report.cause is None):
            report.parameters += found.parameters
            if report.cause:
                report.also += [f"{found.cause}: {found.explanation} {found.advice}"]
            else:
                report.cause, report.origin = found.cause, found.origin
                report.explanation, report.advice = found.explanation, found.advice
        return None

    def _is_finite_untouched(self) -> bool:
        """By a replayer of its own, because compiled code draws other random numbers."""
        replay = self._replay.on(self._case)
        return replay(loss_scale=self._case.loss_scale, untouched=True).is_finite

    def _examine_non_finite(self, is_repeated: bool) -> None:
        """`is_repeated` if an untouched replay has failed already."""
        case, outcome = self._case, self._first
        if outcome.is_finite:
            return self._examine_finite_replay(is_repeated)
        if not is_repeated and self._replay(loss_scale=case.loss_scale).is_finite:
            return self._conclude("not_reproduced")
        if outcome.forward_is_finite and case.loss_scale > 1:
            outcome = self._replay(traced=True)
            if outcome.is_finite:
                self._compare_with_fp32(SilentFaults(self._replay, outcome))
                return None if self._report.cause else self._conclude("loss_scale_overflow")
        if outcome.cause and outcome.cause.origin.phase == "weights":
            return self._conclude("non_finite_weights", outcome.cause.origin)
        recognise_lists(self._replay, outcome)
        if self._blame_corrupt_input(outcome):
            return None
        is_in_attention = containment.is_in_attention(outcome.cause)
        if is_in_attention and self._blame_attention(outcome):
            return None
        self._examine_against_fp32(outcome)
        # A kernel's wrong result may be finite, and overflow only later.
        if (
            not (is_in_attention or self._report.cure)
            and self._replay.met_attention_without_dropout
        ):
            with suppress(OutOfBudget):  # the report is complete without this
                self._blame_attention(outcome)
        return None

    def _examine_finite_replay(self, has_failed_untouched: bool) -> None:
        """The step failed, and its eager replay does not."""
        case, report = self._case, self._report
        can_repeat = has_failed_untouched or case.is_compiled
        if not (not self._is_finite_untouched() if can_repeat else case.fails_only_compiled):
            return self._conclude("not_reproduced")
        self._conclude("kernel_fault")
        report.explanation = wording.ONLY_COMPILED
        proven = containment.prove(self._replay, {"disable_compile": True}, can_repeat)
        if proven and not has_failed_untouched:
            return self._offer(proven)
        # The call of torch.compile is the user's own, and that is the line to change.
        report.advice = wording.without_compilation(by_flag=proven is not None)
        return None

    def _blame_attention(self, outcome: Outcome) -> bool:
        if proven := containment.other_attention_backend(self._replay, outcome.cause):
            self._conclude("kernel_fault", outcome.cause.origin if outcome.cause else None)
            self._blame(Culprits("none"))
            self._offer(proven)
        return proven is not None

    def _examine_against_fp32(self, outcome: Outcome) -> None:
        in_half = self._case.precision != "fp32"
        reference = self._replay.if_possible(in_fp32=True, traced=True) if in_half else outcome
        if reference is None:
            self._conclude("unknown", outcome.cause.origin if outcome.cause else None)
            self._report.advice = wording.NO_FP32
            return None
        if reference.is_finite:
            return self._examine_precision(outcome, reference)
        return self._examine_mathematics(reference)

    def _compare_with_fp32(self, faults: SilentFaults) -> None:
        report, found = self._report, faults.of_precision()
        if found and faults.errors:
            finding, trial = found
            self._conclude(self._precision_cause(finding), finding.origin)
            report.explanation += " " + wording.finite_but_wrong(*faults.errors)
            self._cure_precision(trial)
        elif faults.errors:
            report.explanation += " " + wording.only_rounding(*faults.errors)
        elif self._replay.refusals:
            report.advice = wording.not_compared(next(iter(self._replay.refusals)))

    def _blame_corrupt_input(self, outcome: Outcome) -> bool:
        origin = outcome.cause.origin if outcome.cause else None
        traced = origin if origin and origin.phase == "input" else None
        corruption = corrupt_input(self._case, traced.tensor if traced else None)
        if corruption:
            others = Isolator(self._replay, in_fp32=False).others(corruption.rows)
            rest = self._replay.if_possible(rows=others)
            # The rest may have a fault of their own, or not run alone. The trace is proof enough.
            if traced or not others or (rest and rest.is_finite):
                origin = Origin("input", tensor=corruption.tensor, output=corruption.values)
                self._conclude("bad_input", origin)
                self._blame(Culprits("samples", corruption.rows))
                return True
        if traced:
            self._conclude("bad_input", traced)
        return traced is not None

    def _examine_precision(self, outcome: Outcome, reference: Outcome) -> None:
        if outcome.cause:
            self._conclude(self._precision_cause(outcome.cause), outcome.cause.origin)
        else:
            self._conclude(*_untraced(outcome))
        self._cure_precision(Trial(self._replay, reference))
        suspects = outcome.cause.rows if outcome.cause else []
        isolator = Isolator(self._replay, in_fp32=False)

        def are_safe(rows: list[int]) -> bool:
            """If other rows come close too, the fault is the model's: some met it first."""
            tried = self._replay.if_possible(rows=rows, loss_scale=2.0, traced=True)
            return bool(tried and tried.is_finite and tried.tracer and not tried.tracer.near_limit)

        if are_safe(isolator.others(suspects)[:1]):
            rows = isolator.failing_rows(suspects)
            is_minority = len(rows) <= max(len(self._case.rows) // 4, 1)
            if rows and is_minority and are_safe(isolator.others(rows)):
                self._blame(isolator.unless_drawn(rows))

    def _examine_mathematics(self, outcome: Outcome) -> None:
        finding, isolator = outcome.cause, Isolator(self._replay, in_fp32=True)
        if finding and (short := finding.shortfalls):
            self._conclude("unalignable", finding.origin)
            ids = self._case.ids(list(short))
            self._report.explanation += " " + wording.shortfalls(ids, short.values())
            culprits = Culprits("samples", isolator.failing_rows(finding.rows) or list(short))
        else:
            self._conclude(*(_of_mathematics(finding) if finding else _untraced(outcome)))
            culprits = isolator.culprits(finding)
            self._report.explanation += self._evidence(culprits)
        self._blame(culprits)
        if finding:
            others = isolator.others(culprits.rows) if culprits.rows else None
            self._offer(contain(self._replay, finding, others))

    def _evidence(self, culprits: Culprits) -> str:
        rows = list(culprits.rows)
        if culprits.blame == "samples":
            return wording.in_the_samples(list(constant_fields(self._case, rows)))
        return wording.by_the_draw(self._case.ids(rows)) if culprits.blame == "draw" else ""

    def _cure_precision(self, trial: Trial) -> None:
        proof = PrecisionProof(trial, self._case.loss_scale)
        try:
            proof.run()
        finally:
            self._offer(proof.proven)

    def _precision_cause(self, finding: Finding) -> Cause:
        in_fp16 = self._case.precision == "fp16" or finding.dtype == torch.float16
        if not in_fp16 or finding.origin.op is None:
            return "precision_loss"
        underflows = finding.origin.op in _SINGULAR and finding.met_zero
        return "fp16_underflow" if underflows else "fp16_overflow"

    def _conclude(self, cause: Cause, origin: Origin | None = None) -> None:
        report = self._report
        report.cause, report.origin = cause, origin
        report.explanation, report.advice = wording.CAUSES[cause], ""

    def _blame(self, culprits: Culprits) -> None:
        report, rows = self._report, culprits.rows if culprits.blame == "samples" else []
        report.blame = culprits.blame
        report.samples, report.files = self._case.ids(rows), self._case.files(rows)

    def _offer(self, proven: Proven | None) -> None:
        if proven:
            report = self._report
            report.cure, report.verified = as_overrides(proven.cure), True
            report.proof, report.half_share = proven.proof, proven.half_share
            report.loss_scale = proven.loss_scale


def _of_mathematics(finding: Finding) -> tuple[Cause, Origin]:
    overflows = finding.origin.op == "exp" or _HUGE < finding.largest_input < math.inf
    return "overflow" if overflows else "undefined_operation", finding.origin


def _untraced(outcome: Outcome) -> tuple[Cause, Origin | None]:
    """For a bad step whose loss and gradients are all finite."""
    if outcome.spoiled_buffers:
        name = outcome.spoiled_buffers[0]
        return "non_finite_buffer", Origin("forward", name.rpartition(".")[0], tensor=name)
    if not outcome.gradients:
        return "unknown", None
    name, gradient = max(outcome.gradients.items(), key=lambda item: float(item[1].double().norm()))
    origin = Origin("backward", name.rpartition(".")[0], tensor=name, output=summary(gradient))
    return "gradient_norm_overflow", origin


def diagnose(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    batch: Any,
    precision: Precision = "fp32",
    *,
    optimizer: Any = None,
    loss_scale: float = 1.0,
    stability: Stability | None = None,
    max_replays: int = MAX_REPLAYS,
    more_batches: Iterable[Any] = (),
) -> Report:
    """Replay `loss_fn(model, batch)` and its backward pass, and report what is wrong with them.

    The replays run under autocast at `precision`, from the random state of the moment. Weights,
    gradients, buffers and random state are left as they were. One update of `optimizer`, which
    may be a list, is tried on a copy. `stability` is for flags that the loss reads, and that no
    module of the model holds. A cure has to hold on `more_batches` too.
    """
    if precision not in DTYPES:
        raise InputError(f"There is no precision '{precision}'. {suggest(str(precision), DTYPES)}")
    if not 0 < loss_scale < math.inf or max_replays < 1:
        raise InputError("loss_scale and max_replays must be positive and finite.")
    if isinstance(more_batches, Tensor | Mapping):
        raise InputError("more_batches takes a list of batches. Write more_batches=[batch].")
    more = list(islice(more_batches, _MOST_BATCHES + 1))
    if len(more) > _MOST_BATCHES:
        raise InputError(f"more_batches takes {_MOST_BATCHES} batches at most. Pass a few.")
    case = Case(
        model, loss_fn, [batch], precision, loss_scale, stability=stability, more_batches=more
    )
    if optimizer is not None:
        case.optimizers = checked_optimizers(optimizer)
        case.trained = held_by(case.optimizers, model)
        if not case.trained:
            raise InputError(
                "The optimizer holds none of the model's trainable parameters. Build it from "
                "model.parameters(), after anything that replaces them."
            )
    report = Diagnosis(case, max_replays + _REPLAYS_PER_BATCH * len(more)).report()
    if report.cause is None:
        report.advice = report.advice or NOT_AGAIN
    return report
