"""Search for the cheapest cure of one step that is correct in fp32 and wrong in half precision."""

from collections import Counter

from steadytrain.doctor.candidates import Candidate, flags_to_try
from steadytrain.doctor.comparison import beyond_rounding
from steadytrain.doctor.cures import WHOLE_MODEL
from steadytrain.doctor.outcome import Outcome
from steadytrain.doctor.sites import Site
from steadytrain.doctor.trial import Trial
from steadytrain.stability.precision import FP16_MAX

# Where a layer has overflowed, the same layer of other blocks often grows with it.
_SIBLING_MARGIN = 8
_ROUNDS_BEFORE_ALL_SIBLINGS = 4
# Autocast runs or casts these in half precision whatever their inputs, so no other cure helps them.
_ALWAYS_HALF = {"mm", "addmm", "bmm", "baddbmm", "convolution", "_to_copy"}


class PrecisionSearch:
    """Tries flags first, as they keep matmuls in half precision, then layers, then blocks."""

    def __init__(self, trial: Trial, start: Candidate, loss_scale: float, is_first: bool) -> None:
        """`start` is always kept. On later steps, an error traced to no module is rounding."""
        self._trial, self._start, self._is_first = trial, start, is_first
        self._loss_scale = loss_scale
        self._certain: set[str] = {*start.flags, *start.modules}
        self.found: tuple[Candidate, Outcome] | None = None
        """The best cure so far, which is offered if the budget runs out."""
        self.start_has_failed = False

    def run(self) -> None:
        if self._start.cure and self._holds(self._start):
            return
        self.start_has_failed = True
        grown = self._grow(*self._with_runnable_flags())
        if self.found is None and self._holds(grown.with_modules([WHOLE_MODEL])):
            self._holds(self._narrow(grown))
        if self.found:
            self._shrink(self.found[0])

    def _with_runnable_flags(self) -> tuple[Candidate, Outcome | None]:
        flags = flags_to_try(self._trial.replay.case)
        candidate = self._start.with_flags(flags)
        if (outcome := self._attempt(candidate)) or not flags:
            return candidate, outcome
        runnable = [flag for flag in flags if self._attempt(self._start.with_flags([flag]))]
        candidate = self._start.with_flags(runnable)
        return candidate, self._attempt(candidate)

    def _grow(self, candidate: Candidate, outcome: Outcome | None) -> Candidate:
        """Cover the faults that a trace shows. Fixing one overflow often uncovers the next."""
        rounds = Counter[str]()
        while outcome:
            sites = self._faults(candidate, outcome)
            if sites is None:
                self.found = candidate, outcome
                additions = self._close_to_the_limit(candidate, outcome)
            else:
                additions = {self._around(site, candidate): site for site in sites}
                additions.pop("", None)
            if not additions:
                break
            for name, site in additions.items():
                siblings = candidate.siblings(name)
                rounds[siblings[0]] += 1
                if rounds[siblings[0]] < _ROUNDS_BEFORE_ALL_SIBLINGS:
                    siblings = [name, *_heading_over(siblings, self._trial.reference)]
                candidate = candidate.with_modules(siblings)
                if site is None or (name == site.module and site.op in _ALWAYS_HALF):
                    self._certain.update(siblings)
            outcome = self._attempt(candidate)
        return candidate

    def _narrow(self, needed: Candidate) -> Candidate:
        """Searches top down, for a fault that no trace shows, such as gradient underflow."""
        model, waiting = self._trial.replay.case.model, [WHOLE_MODEL]
        while waiting:
            name = waiting.pop()
            path = "" if name == WHOLE_MODEL else name
            children = model.get_submodule(path).named_children()
            parts = [f"{path}.{key}".lstrip(".") for key, _ in children]
            parts = [part for part in parts if not needed.covers(part)]
            if parts and self._holds(needed.with_modules([*waiting, *parts])):
                waiting += self._fewest(needed.with_modules(waiting), parts)
            else:
                needed = needed.with_modules([name])
                self._certain.add(name)
        return needed

    def _fewest(self, kept: Candidate, parts: list[str]) -> list[str]:
        """Bisects for the `parts` that are needed in addition to `kept`. At least one is."""
        if len(parts) == 1:
            return parts
        first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        for half in (first, second):
            if self._holds(kept.with_modules(half)):
                return self._fewest(kept, half)
        first = self._fewest(kept.with_modules(second), first)
        return first + self._fewest(kept.with_modules(first), second)

    def _shrink(self, candidate: Candidate) -> None:
        groups = dict.fromkeys(tuple(candidate.siblings(name)) for name in candidate.modules)
        for group in [*groups, *([flag] for flag in reversed(candidate.flags))]:
            fewer = candidate.without(set(group) - self._certain)
            if fewer != candidate and fewer.cure and self._holds(fewer):
                candidate = fewer

    def _holds(self, candidate: Candidate) -> bool:
        """Whether this is a cure with a margin. If so, it becomes the one to offer."""
        outcome = self._attempt(candidate)
        if not (outcome and outcome.is_finite) or self._close_to_the_limit(candidate, outcome):
            return False
        if self._is_first:
            holds = self._trial.is_right(outcome)
        else:
            holds = self._faults(candidate, outcome) is None
        if holds:
            self.found = candidate, outcome
        return holds

    def _attempt(self, candidate: Candidate) -> Outcome | None:
        outcome = self._trial.attempt(candidate.cure, self._loss_scale)
        if outcome and outcome.is_finite:
            self._loss_scale = outcome.loss_scale
        return outcome

    def _faults(self, candidate: Candidate, outcome: Outcome) -> list[Site] | None:
        """None if the step is correct. Empty if it is wrong, but the trace does not show where."""
        trial, findings = self._trial, outcome.causes
        if outcome.is_finite:
            if self._trial.is_right(outcome):
                return None
            silent = beyond_rounding(outcome, trial.reference)
            if silent is None and not self._is_first:
                return None
            findings = [silent] if silent else []
        return [finding.site for finding in findings if finding.site]

    def _around(self, site: Site, candidate: Candidate) -> str:
        """The smallest module that could help and is not yet in fp32; empty if there is none."""
        name, before = site.module or "", site.after or ""
        # An fp32 output from the module before may be enough, and costs less than the whole.
        is_near = not name or (before.startswith(f"{name}.") and site.op not in _ALWAYS_HALF)
        if is_near and before and not (name and candidate.covers(before)):
            name = before
        while name and candidate.covers(name):
            name = name.rpartition(".")[0]
        return name

    def _close_to_the_limit(self, candidate: Candidate, outcome: Outcome) -> dict[str, Site | None]:
        """Modules that could overflow on the next batch. Covering one may fix those after it."""
        assert outcome.tracer
        found: dict[str, Site | None] = {}
        for site in outcome.tracer.near_limit:
            name = site.module or site.after
            if name and (not found or site.op in _ALWAYS_HALF) and not candidate.covers(name):
                found.setdefault(self._around(site, candidate), site)
        siblings = {other for name in candidate.modules for other in candidate.siblings(name)}
        for name in _heading_over(sorted(siblings), outcome):
            if not candidate.covers(name):
                found.setdefault(name, None)
        return found


def _heading_over(names: list[str], outcome: Outcome) -> list[str]:
    assert outcome.tracer
    large = [
        f"{n}." for n, peak in outcome.tracer.peaks.items() if peak * _SIBLING_MARGIN > FP16_MAX
    ]
    return [name for name in names if any(inner.startswith(f"{name}.") for inner in large)]
