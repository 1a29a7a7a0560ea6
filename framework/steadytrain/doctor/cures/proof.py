"""Prove a precision cure on the failing step, under other seeds, and on more batches."""

from collections import deque

from steadytrain.doctor.causes import wording
from steadytrain.doctor.cures.search import Candidate, PrecisionSearch
from steadytrain.doctor.cures.trial import Trial, other_steps
from steadytrain.doctor.replay.outcome import Outcome
from steadytrain.doctor.replay.replayer import Replayer
from steadytrain.stability.cures import Proven


class PrecisionProof:
    """When the cure fails on a step, it is extended, and the earlier steps are replayed again."""

    def __init__(self, first: Trial, loss_scale: float) -> None:
        self._first, self._loss_scale = first, loss_scale
        self._seeds, self._batches = other_steps(first.replay)
        self._candidate = Candidate.empty(first.replay.case)
        self._outcome: Outcome | None = None
        """The failing step's outcome under the candidate. None until it is known to be correct."""
        self._errors: dict[Replayer, tuple[float, float]] = {}
        self._unusable: list[Replayer] = []

    def run(self) -> None:
        """If the budget runs out, `proven` still holds what has been shown by then."""
        first = self._first.replay
        waiting = deque([first, *self._seeds, *self._batches])
        while waiting:
            replay = waiting.popleft()
            trial = self._first if replay is first else Trial.of(replay)
            if trial is None:
                self._unusable.append(replay)
                continue
            passed = list(self._errors)
            if not self._cure(trial):
                return
            if first in passed and first not in self._errors:
                waiting.appendleft(first)
            waiting += [
                other for other in passed if other is not first and other not in self._errors
            ]

    @property
    def proven(self) -> Proven | None:
        if self._outcome is None or not self._candidate.cure:
            return None
        seeds, batches = (sum(r in self._errors for r in rs) for rs in (self._seeds, self._batches))
        worst = max(gradient for _, gradient in self._errors.values())
        is_exact = self._first.is_exact(self._outcome)
        case = self._first.replay.case
        is_scaled = case.precision == "fp16" and case.can_scale_loss
        scale = self._outcome.loss_scale if is_scaled else None
        proof = wording.proof(
            self._errors[self._first.replay],
            None if is_exact else self._first.rounding[1],
            scale,
        ) + wording.also_holds(seeds, batches, worst, len(self._unusable))
        return Proven(self._candidate.cure, proof, self._outcome.flops.half_share, scale)

    def _cure(self, trial: Trial) -> bool:
        is_first = trial is self._first
        search = PrecisionSearch(trial, self._candidate, self._loss_scale, is_first)
        try:
            search.run()
        finally:
            has_failed = search.found is None and search.start_has_failed
            if has_failed or (search.found and search.found[0] != self._candidate):
                self._outcome, self._errors = None, {}
            if search.found:
                self._candidate, outcome = search.found
                self._errors[trial.replay] = outcome.errors(trial.reference)
                if is_first:
                    self._outcome, self._loss_scale = outcome, outcome.loss_scale
        return search.found is not None
