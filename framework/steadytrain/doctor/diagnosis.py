"""From a step to a report."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

from torch import Tensor, nn

from steadytrain.doctor import kernel_faults, wording
from steadytrain.doctor.budget import Budget, OutOfBudget, Resource
from steadytrain.doctor.case import Case
from steadytrain.doctor.comparison import silent_fault
from steadytrain.doctor.config import MAX_REPLAYS
from steadytrain.doctor.containment import contain
from steadytrain.doctor.cures import Proven, as_overrides, parse_overrides
from steadytrain.doctor.findings import Finding
from steadytrain.doctor.isolation import Isolator, corrupt_input
from steadytrain.doctor.proof import PrecisionProof
from steadytrain.doctor.replay import Outcome, Replayer
from steadytrain.doctor.report import Cause, Origin, Report
from steadytrain.doctor.tensors import extremes, float_tensors, summary
from steadytrain.doctor.trial import Trial
from steadytrain.errors import InputError, suggest
from steadytrain.stability.flags import Stability
from steadytrain.stability.kernels import is_compiled
from steadytrain.stability.precision import DTYPES, Precision

# Operations that are undefined at zero, and that overflow only there.
_SINGULAR = {
    "div",
    "div_",
    "reciprocal",
    "rsqrt",
    "sqrt",
    "log",
    "log2",
    "log10",
    "linalg_vector_norm",
}
_MOST_BATCHES, _REPLAYS_PER_BATCH = 100, 10
_HUGE = 1e6  # with inputs like this, any operation has probably overflowed inside


def diagnose(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    batch: Any,
    precision: Precision = "fp32",
    *,
    loss_scale: float = 1.0,
    stability: Stability | None = None,
    max_replays: int = MAX_REPLAYS,
    more_batches: Iterable[Any] = (),
) -> Report:
    """Replay `loss_fn(model, batch)` and its backward pass, and report what is wrong with them.

    The replays run under autocast at `precision`, from the random state of the moment. Weights,
    gradients, buffers and random state are left as they were. `stability` is for flags that the
    loss reads, and that no module of the model holds. A cure has to hold on `more_batches` too.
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
    case.is_compiled = is_compiled(model)
    return Diagnosis(case, max_replays + _REPLAYS_PER_BATCH * len(more)).report()


class Diagnosis:
    def __init__(self, case: Case, max_replays: int, known_to_fail: bool = False) -> None:
        self._case, self._known_to_fail = case, known_to_fail
        self._replay = Replayer(case, Budget(max_replays, case.deadline))
        self._report = Report()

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
        try:
            self._examine()
        except OutOfBudget as error:
            self._conclude_early(error.resource)
        refusals = self._replay.refusals.items()
        self._report.could_not_run = [f"{what} could not run: {why}" for why, what in refusals]
        self._report.replays = self.replays
        return self._report

    def confirms(self, cure: list[str]) -> bool:
        """Whether a cure that was proven on an earlier step is one for this step too."""
        flags, case = parse_overrides(cure), self._case
        try:
            if flags.keys() & {"attention_backend", "disable_compile"}:
                return kernel_faults.prove(self._replay, flags) is not None
            trial = Trial.of(self._replay) if case.precision != "fp32" else None
            if trial is None:  # the cure only contains the fault
                outcome = self._replay.if_possible(flags)
                return bool(outcome and outcome.is_finite)
            outcome = trial.attempt(flags, case.loss_scale)
            return bool(outcome and trial.is_right(outcome))
        except OutOfBudget:
            return False

    def _conclude_early(self, resource: Resource) -> None:
        report, first = self._report, vars(self).get("_first")
        if first is None:
            self._conclude("unknown")
            report.explanation = "the step could not be replayed."
        elif report.cause is None and not first.is_finite:
            self._conclude("unknown", first.cause.origin if first.cause else None)
        elif report.cause is None:
            report.explanation = "The step is finite."
        report.ran_out_of, report.advice = resource, wording.RAN_OUT[resource]

    def _examine(self) -> None:
        outcome = self._first
        if outcome.is_finite and self._fails_only_compiled():
            self._conclude("kernel_fault")
            self._report.explanation = wording.ONLY_COMPILED
            return self._offer(kernel_faults.prove(self._replay, {"disable_compile": True}))
        if outcome.is_finite:
            return (
                self._conclude("not_reproduced")
                if self._known_to_fail
                else self._examine_finite(outcome)
            )
        if self._replay(loss_scale=self._case.loss_scale).is_finite:
            return self._conclude("not_reproduced")
        if outcome.forward_is_finite and self._case.loss_scale > 1:
            outcome = self._replay(traced=True)
            if outcome.is_finite:
                self._examine_finite(outcome)
                return None if self._report.cause else self._conclude("loss_scale_overflow")
        if outcome.cause and outcome.cause.origin.phase == "weights":
            return self._conclude("non_finite_weights", outcome.cause.origin)
        if self._blame_corrupt_input(outcome):
            return None
        is_in_attention = kernel_faults.is_in_attention(outcome.cause)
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

    def _fails_only_compiled(self) -> bool:
        """For a step whose eager replay is finite."""
        case = self._case
        if not case.is_compiled:
            return case.fails_only_compiled
        replay = self._replay.on(case)  # compiled code draws other random numbers
        compiled = replay.if_possible(loss_scale=case.loss_scale, compiled=True)
        return bool(compiled and not compiled.is_finite)

    def _blame_attention(self, outcome: Outcome) -> bool:
        if proven := kernel_faults.other_attention_backend(self._replay, outcome.cause):
            self._conclude("kernel_fault", outcome.cause.origin if outcome.cause else None)
            self._blame([])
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

    def _examine_finite(self, outcome: Outcome) -> None:
        model = self._case.model
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            # A NaN that this step just did not use.
            if float_tensors(tensor) and math.isnan(extremes(tensor)[0]):
                origin = Origin(
                    "weights", name.rpartition(".")[0], tensor=name, output=summary(tensor)
                )
                return self._conclude("non_finite_weights", origin)
        self._report.explanation = wording.HEALTHY
        if self._case.precision == "fp32":
            return None
        trial = Trial.of(self._replay)
        if trial is None and self._replay.refusals:
            self._report.advice = wording.not_compared(next(iter(self._replay.refusals)))
        if trial is None or trial.is_exact(outcome):
            return None
        errors = outcome.errors(trial.reference)
        finding = silent_fault(self._replay, {}, outcome, trial.reference)
        if finding is None:
            self._report.explanation += " " + wording.only_rounding(*errors)
            return None
        self._conclude(self._precision_cause(finding), finding.origin)
        self._report.explanation += " " + wording.finite_but_wrong(*errors)
        return self._cure_precision(trial)

    def _blame_corrupt_input(self, outcome: Outcome) -> bool:
        origin = outcome.cause.origin if outcome.cause else None
        traced = origin if origin and origin.phase == "input" else None
        corruption = corrupt_input(self._case, traced.tensor if traced else None)
        if corruption:
            others = Isolator(self._replay, in_fp32=False).others(corruption.rows)
            rest = self._replay.if_possible(rows=others)
            # The rest may have a fault of their own; that they run shows that these are samples.
            if not others or (rest and (traced or rest.is_finite)):
                origin = Origin("input", tensor=corruption.tensor, output=corruption.values)
                self._conclude("bad_input", origin)
                self._blame(corruption.rows)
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
            rows = isolator.culprits(suspects)
            is_minority = len(rows) <= max(len(self._case.rows) // 4, 1)
            if rows and is_minority and are_safe(isolator.others(rows)):
                self._blame(rows)

    def _examine_mathematics(self, outcome: Outcome) -> None:
        finding = outcome.cause
        if finding is None:
            self._conclude(*_untraced(outcome))
        elif finding.shortfalls:
            self._conclude("unalignable", finding.origin)
        else:
            self._conclude(
                "overflow" if _overflows(finding) else "undefined_operation", finding.origin
            )
        isolator = Isolator(self._replay, in_fp32=True)
        shortfalls = finding.shortfalls if finding else {}
        rows = isolator.culprits(finding.rows if finding else []) or list(shortfalls)
        self._blame(rows)
        if shortfalls:
            ids = self._case.ids(list(shortfalls))
            self._report.explanation += " " + wording.shortfalls(ids, shortfalls.values())
        if finding:
            self._offer(contain(self._replay, finding, isolator.others(rows) if rows else None))

    def _cure_precision(self, trial: Trial) -> None:
        proof = PrecisionProof(trial, self._case.loss_scale)
        try:
            proof.run()
        finally:
            self._offer(proof.proven)

    def _precision_cause(self, finding: Finding) -> Cause:
        if self._case.precision != "fp16" or finding.origin.op is None:
            return "precision_loss"
        underflows = finding.origin.op in _SINGULAR and finding.met_zero
        return "fp16_underflow" if underflows else "fp16_overflow"

    def _conclude(self, cause: Cause, origin: Origin | None = None) -> None:
        report = self._report
        report.cause, report.origin = cause, origin
        report.explanation, report.advice = wording.CAUSES[cause]

    def _blame(self, rows: list[int]) -> None:
        self._report.samples, self._report.files = self._case.ids(rows), self._case.files(rows)

    def _offer(self, proven: Proven | None) -> None:
        if proven:
            report = self._report
            report.cure, report.verified = as_overrides(proven.cure), True
            report.proof, report.half_share = proven.proof, proven.half_share
            report.loss_scale = proven.loss_scale
            report.advice = wording.advice_with(proven.cure, report.cause)
            if proven.loss_scale and proven.loss_scale > self._case.loss_scale:
                report.advice = wording.needs_loss_scale(proven.loss_scale)


def _overflows(finding: Finding) -> bool:
    return finding.origin.op == "exp" or _HUGE < finding.largest_input < math.inf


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
