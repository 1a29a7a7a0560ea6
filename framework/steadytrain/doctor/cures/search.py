"""Search for the cheapest cure of one step that is correct in fp32 and wrong in half precision."""

import re
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from steadytrain.doctor.causes import wording
from steadytrain.doctor.cures.trial import Trial, beyond_rounding, other_steps
from steadytrain.doctor.replay.case import Case
from steadytrain.doctor.replay.outcome import Outcome
from steadytrain.doctor.replay.replayer import Replayer
from steadytrain.doctor.replay.sites import Site
from steadytrain.stability.applying import Guards
from steadytrain.stability.cures import WHOLE_MODEL, Cure, Proven, flag_holders
from steadytrain.stability.flags import DTYPE_FLAGS
from steadytrain.stability.layout import Parts
from steadytrain.stability.precision import FP16_MAX
from steadytrain.stability.structure import own_flag

_SIBLINGS_FOR_A_GLOB = 4
_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")
# Where a layer has overflowed, the same layer of other blocks often grows with it.
_SIBLING_MARGIN = 8
_ROUNDS_BEFORE_ALL_SIBLINGS = 4
# Autocast runs or casts these in half precision whatever their inputs, so no other cure helps them.
_ALWAYS_HALF = {"mm", "addmm", "bmm", "baddbmm", "convolution", "_to_copy"}


@dataclass(frozen=True)
class Candidate:
    names: tuple[str, ...]
    """The names of all the model's modules, in order."""
    already: tuple[str, ...]
    """The patterns that `fp32_modules` had before. A cure replaces that list, so it keeps them."""
    flags: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()

    @classmethod
    def empty(cls, case: Case) -> "Candidate":
        guards = Guards.of(case.model)
        names = tuple(name for name, _ in case.model.named_modules())
        return cls(names, tuple(guards.stability.fp32_modules if guards else ()))

    @property
    def cure(self) -> Cure:
        cure: dict[str, object] = {flag: True for flag in DTYPE_FLAGS if flag in self.flags}
        if not self.modules:
            return cure
        patterns = []
        for name in filter(self.modules.__contains__, (*self.names, "*")):
            siblings = self.siblings(name)
            is_everywhere = len(siblings) >= _SIBLINGS_FOR_A_GLOB and {*siblings} <= {*self.modules}
            glob = _INDEX.sub("*", name, count=1)
            # `*` also matches dots, so the glob may match more than the siblings.
            is_exact = is_everywhere and all(
                self.covers(other) for other in self.names if fnmatchcase(other, glob)
            )
            patterns.append(glob if is_exact else name)
        return cure | {"fp32_modules": [*self.already, *dict.fromkeys(patterns)]}

    def covers(self, name: str) -> bool:
        return any(is_within(name, pattern) for pattern in (*self.already, *self.modules))

    def siblings(self, name: str) -> list[str]:
        """The same part in every block of its list, this one included."""
        before, after = _around_index(name) or (None, None)
        return [n for n in self.names if _around_index(n) == (before, after)] if before else [name]

    def with_modules(self, additions: Iterable[str]) -> "Candidate":
        grown = self
        for name in additions:
            if not grown.covers(name):
                kept = (other for other in grown.modules if not is_within(other, name))
                grown = replace(grown, modules=(*kept, name))
        return grown

    def with_flags(self, flags: Iterable[str]) -> "Candidate":
        return replace(self, flags=tuple(dict.fromkeys([*self.flags, *flags])))

    def without(self, dropped: Iterable[str]) -> "Candidate":
        """`dropped` holds flags, or modules."""
        gone = set(dropped)
        flags, modules = (
            tuple(n for n in ns if n not in gone) for ns in (self.flags, self.modules)
        )
        return replace(self, flags=flags, modules=modules)


def flags_to_try(case: Case) -> list[str]:
    """The flags that would affect a module which they do not affect yet."""
    guards, parts = Guards.of(case.model), Parts(case.model)
    targets = [parts.blocks, parts.conditioning + parts.possible_conditioning, parts.norms]
    owned = {own_flag(module) for module in case.model.modules()}
    holders = flag_holders(case.model, case.stability)
    has_readers = any(hasattr(m, "stability") and not own_flag(m) for m in case.model.modules())

    def is_new(flag: str, is_found: bool) -> bool:
        is_read = flag in owned or has_readers or case.stability is not None
        is_off = not all(getattr(holder, flag, True) for holder in holders)
        return (is_read and is_off) or (
            is_found and not (guards and getattr(guards.stability, flag))
        )

    return [
        flag for flag, found in zip(DTYPE_FLAGS, targets, strict=True) if is_new(flag, bool(found))
    ]


def is_within(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _around_index(name: str) -> tuple[str, str] | None:
    index = _INDEX.search(name)
    return (name[: index.start()], name[index.end() :]) if index else None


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
