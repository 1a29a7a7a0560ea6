"""Find where a half-precision step goes wrong while all its results stay finite."""

from steadytrain.doctor.findings import Finding
from steadytrain.doctor.outcome import Outcome
from steadytrain.doctor.sites import Site

_BEYOND_ROUNDING = 0.2  # relative error of a module's output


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
