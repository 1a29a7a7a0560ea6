"""A candidate cure: dtype flags, and modules to run in fp32."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from steadytrain.doctor.case import Case
from steadytrain.doctor.cures import Cure, flag_holders
from steadytrain.stability.flags import DTYPE_FLAGS
from steadytrain.stability.guards import Guards
from steadytrain.stability.layout import Parts
from steadytrain.stability.structure import own_flag

_SIBLINGS_FOR_A_GLOB = 4
_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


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
