"""A step on which a cure has to hold, and the fp32 replay that is its reference."""

from dataclasses import replace
from functools import cached_property

from steadytrain.doctor.replay.outcome import Outcome
from steadytrain.doctor.replay.replayer import Replayer
from steadytrain.doctor.replay.sites import Site
from steadytrain.doctor.replay.trace import Finding
from steadytrain.stability.cures import Cure

LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.01, 0.05
# A replay that rounds only matmuls is one sample of the model's noise, and tends to be low.
_ROUNDING_MARGIN = 3.0
_WIDEST_TOLERANCE = 0.9  # an all-zero gradient has a relative error of 1
_SCALE_STEP, _HIGHEST_SCALE = 32, 2.0**24
OTHER_SEEDS = (7001, 7002)
_BEYOND_ROUNDING = 0.2  # relative error of a module's output


class Trial:
    def __init__(self, replay: Replayer, reference: Outcome) -> None:
        """`reference` is the traced fp32 replay, and finite."""
        self.replay, self.reference = replay, reference

    @classmethod
    def of(cls, replay: Replayer) -> "Trial | None":
        """None if the step fails in fp32 too."""
        reference = replay.if_possible(in_fp32=True, traced=True)
        return cls(replay, reference) if reference and reference.is_finite else None

    @cached_property
    def rounding(self) -> tuple[float, float]:
        """The errors of loss and gradient that this model has when nothing overflows."""
        rounded = self.replay.if_possible(in_fp32=True, rounded=True)
        return rounded.errors(self.reference) if rounded and rounded.is_finite else (0.0, 0.0)

    def is_exact(self, outcome: Outcome) -> bool:
        return is_within(outcome, self.reference)

    def is_right(self, outcome: Outcome) -> bool:
        if not outcome.is_finite or self.is_exact(outcome):
            return outcome.is_finite
        if absorbed_overflow(outcome, self.reference):  # so the error is more than rounding
            return False
        loss, gradient = (min(_ROUNDING_MARGIN * e, _WIDEST_TOLERANCE) for e in self.rounding)
        return is_within(outcome, self.reference, loss, gradient)

    def attempt(self, cure: Cure, scale: float) -> Outcome | None:
        """A traced replay at the working loss scale nearest to `scale`. None if it cannot run."""

        def at(scale: float) -> Outcome | None:
            return self.replay.if_possible(cure, loss_scale=scale, traced=True)

        outcome, has_fallen = at(scale), False
        if self.replay.case.precision != "fp16" or not self.replay.case.can_scale_loss:
            return outcome
        while outcome and outcome.forward_is_finite and not outcome.is_finite and scale > 1:
            outcome, has_fallen = at(scale := max(scale / _SCALE_STEP, 1.0)), True
        # Small gradients may underflow, and a gain may show only several steps up.
        while outcome and outcome.is_finite and not has_fallen and scale < _HIGHEST_SCALE:
            if absorbed_overflow(outcome, self.reference):  # no scale helps the forward pass
                break
            _, error = outcome.errors(self.reference)
            if error <= GRADIENT_TOLERANCE or self.is_right(outcome):
                break
            higher = at(scale := min(scale * _SCALE_STEP, _HIGHEST_SCALE))
            if not (higher and higher.is_finite):
                break
            if higher.errors(self.reference)[1] < 0.9 * error:
                outcome = higher
        return outcome


def is_within(outcome: Outcome, reference: Outcome, loss: float = 0, gradient: float = 0) -> bool:
    """Of these relative errors, or of the usual tolerances if those are wider."""
    if not outcome.is_finite:
        return False
    errors = outcome.errors(reference)
    return errors[0] <= max(loss, LOSS_TOLERANCE) and errors[1] <= max(gradient, GRADIENT_TOLERANCE)


def other_steps(replay: Replayer) -> tuple[list[Replayer], list[Replayer]]:
    """The same batch under other seeds, if the step draws random numbers, and the other batches."""
    case = replay.case
    seeds = OTHER_SEEDS if replay.draws_random_numbers else ()
    return (
        [replay.on(replace(case, other_seed=seed)) for seed in seeds],
        [
            replay.on(
                replace(case, micro_batches=[batch], seeds=None, factors=None, other_seed=number)
            )
            for number, batch in enumerate(case.more_batches, max(OTHER_SEEDS) + 1)
        ],
    )


def beyond_rounding(outcome: Outcome, reference: Outcome) -> Finding | None:
    """Both outcomes are traced. None means that they differ by no more than rounding."""
    return absorbed_overflow(outcome, reference) or wrong_output(outcome, reference)


def absorbed_overflow(outcome: Outcome, reference: Outcome) -> Finding | None:
    """As when 1 / inf gives 0, or a model clips its stream."""
    also_in_fp32 = {finding.place for finding in non_finite_results(reference)}
    return next((f for f in non_finite_results(outcome) if f.place not in also_in_fp32), None)


def non_finite_results(outcome: Outcome) -> list[Finding]:
    """A mask's -inf does no harm."""
    assert outcome.tracer
    return [f for f in outcome.tracer.findings if f.site and not f.looks_like_mask]


def wrong_output(outcome: Outcome, reference: Outcome) -> Finding | None:
    """The first module whose output is far from the reference's."""
    exact = reference.outputs
    for call, output in outcome.outputs.items():
        if call in exact and exact[call].shape == output.shape:
            expected, found = (t.double().nan_to_num(0, 0, 0) for t in (exact[call], output))
            if (found - expected).norm() > _BEYOND_ROUNDING * expected.norm():
                return Finding.at(Site(False, call[0], None, None), output=output)
    return None
