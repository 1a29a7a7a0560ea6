"""Faults of a step whose loss and gradients are finite."""

import math
from collections.abc import Iterator

from steadytrain.doctor.budget import OutOfBudget
from steadytrain.doctor.causes import wording
from steadytrain.doctor.cures.trial import (
    Trial,
    beyond_rounding,
    is_within,
    non_finite_results,
    wrong_output,
)
from steadytrain.doctor.probes.missing_gradients import missing_gradients, underflowed_gradients
from steadytrain.doctor.probes.updates import bad_update, held_by
from steadytrain.doctor.replay.outcome import Outcome
from steadytrain.doctor.replay.replayer import Replayer
from steadytrain.doctor.replay.tensors import extremes, float_tensors, summary
from steadytrain.doctor.replay.trace import Finding
from steadytrain.doctor.report import Origin, Report
from steadytrain.errors import is_out_of_memory, shortened


class SilentFaults:
    """A healthy step is not traced unless it has to be, because a trace costs several steps."""

    def __init__(self, replay: Replayer, outcome: Outcome) -> None:
        """`outcome` is of a replay that was `compared` or `traced`."""
        self._replay, self._case, self._outcome = replay, replay.case, outcome
        self._reference: Outcome | None = None
        self.errors: tuple[float, float] | None = None
        """Of the loss and the gradient against fp32, if either is beyond the usual tolerance."""

    def unused_nan(self) -> Origin | None:
        """A weight or buffer that holds one."""
        model = self._case.model
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if float_tensors(tensor) and not tensor.is_meta and math.isnan(extremes(tensor)[0]):
                module = name.rpartition(".")[0]
                return Origin("weights", module, tensor=name, output=summary(tensor))
        return None

    def of_precision(self) -> tuple[Finding, Trial] | None:
        """Where the step departs from fp32 by more than rounding."""
        replay, outcome = self._replay, self._outcome
        if self._case.precision == "fp32":
            return None
        reference = replay.if_possible(in_fp32=True, compared=True)
        if not (reference and reference.is_finite):
            return None
        self._reference = reference
        if is_within(outcome, reference):
            return None
        self.errors, is_wrong = outcome.errors(reference), wrong_output(outcome, reference)
        if not (is_wrong or self._case.precision == "fp16"):
            return None
        traced = outcome if outcome.tracer else replay(loss_scale=outcome.loss_scale, traced=True)
        if not (is_wrong or non_finite_results(traced)) or not (trial := Trial.of(replay)):
            return None
        self._reference = trial.reference
        finding = beyond_rounding(traced, trial.reference)
        return (finding, trial) if finding else None

    def others(self, precision_is_right: bool) -> Iterator[Report]:
        """After `of_precision`. No flag cures these."""
        case, outcome, reference = self._case, self._outcome, self._reference
        trained = set(held_by((), case.model) if case.trained is None else case.trained)
        if outcome.unnormalised_ctc:
            origin, total = outcome.unnormalised_ctc
            explanation, advice = wording.unnormalised_ctc(total)
            yield Report("unnormalised_input", origin, explanation=explanation, advice=advice)
        found = [missing_gradients(self._replay, reference or outcome, trained)]
        if reference and precision_is_right and case.precision == "fp16":
            found += [underflowed_gradients(outcome, reference, trained)]
        yield from filter(None, [*found, *map(self._of_update, case.optimizers)])

    def _of_update(self, optimizer: object) -> Report | None:
        try:
            return bad_update(optimizer, self._case.model, self._outcome.gradients)
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfBudget("memory") from None
            self._replay.refusals.setdefault(shortened(error), "an update of the optimizer's copy")
            return None
