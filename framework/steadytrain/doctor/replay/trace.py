"""Follow non-finite values from the operation that made them to the loss or a gradient.

Healthy models make such values too, in masks and in branches that `where` discards. So each
tensor's memory carries the findings that its non-finite values stem from, and only those that
arrive are causes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain._util.tensors import map_tensors
from steadytrain.doctor.replay import tensors
from steadytrain.doctor.replay.arithmetic import is_fused_attention
from steadytrain.doctor.replay.batches import named_tensors
from steadytrain.doctor.replay.case import Part
from steadytrain.doctor.replay.sites import Locator, Site
from steadytrain.doctor.report import Origin
from steadytrain.stability.precision import FP16_MAX
from steadytrain.stability.zero_infinity import shortfalls

_Call = Callable[[Any, Any, Any], Any]
_MASK_CONSTANT = -0.99 * FP16_MAX  # a mask at fp16's minimum is meant to be there


@dataclass(eq=False)
class Finding:
    origin: Origin
    site: Site | None = None
    is_intended: bool = False
    """True for a mask. It is not a fault itself, but an operation on it can cause one."""
    looks_like_mask: bool = False
    dtype: torch.dtype | None = None
    met_zero: bool = False
    """Whether an input held an exact zero, which points to underflow or a singularity."""
    largest_input: float = 0.0
    """The largest absolute input value; infinite if an input held a mask."""
    rows: list[int] = field(default_factory=list)
    """The rows whose output is not finite. A guess, until a replay confirms it."""
    shortfalls: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For a CTC loss: the frames that each short row had, and the frames it needed."""
    order: int = 0

    @classmethod
    def at(cls, site: Site, inputs: Any = (), output: Tensor | None = None) -> "Finding":
        operands = tensors.float_tensors(inputs)
        origin = Origin(
            "backward" if site.is_backward else "forward",
            site.module,
            site.op,
            site.source,
            inputs=tuple(map(tensors.summary, operands[:4])),
            output=None if output is None else tensors.summary(output),
        )
        return cls(
            origin,
            site,
            looks_like_mask=output is not None and tensors.only_minus_infinity(output),
            dtype=None if output is None else output.dtype,
            met_zero=any(bool((operand == 0).any()) for operand in operands),
            largest_input=max((abs(x) for t in operands for x in tensors.extremes(t)), default=0),
        )

    def rank(self) -> tuple[bool, bool, int]:
        """Lowest for the likeliest cause: a fault before a mask, then the earliest."""
        return self.is_intended, self.looks_like_mask, self.order

    @property
    def place(self) -> str:
        """A key that identifies the same fault in another replay or another step."""
        origin = self.origin
        return f"{origin.phase} {origin.tensor or origin.module} {origin.op} {origin.source}"


def spoiled_rows(output: Tensor, part: Part) -> list[int]:
    """The non-finite rows, if the first dimension is the batch, perhaps merged with others."""
    if not (part.size and output.ndim) or len(output) % part.size:
        return []
    is_spoiled = ~output.isfinite().reshape(part.size, -1).all(1)
    return [part.first_row + row for row in is_spoiled.nonzero().flatten().tolist()]


def ctc_shortfalls(args: Any, first_row: int) -> dict[int, tuple[int, int]]:
    """The frames that each short row has and needs, from the CTC kernel's arguments."""
    return {first_row + row: frames for row, frames in shortfalls(*args[1:4]).items()}


class Tracer:
    def __init__(self, model: nn.Module, in_fp32: bool) -> None:
        self.locator = Locator(model)
        self.findings: list[Finding] = []
        self.near_limit: list[Site] = []
        """Forward operations whose fp16 result is within 2x of the limit."""
        self.peaks: dict[str, float] = {}
        """By module, its largest finite result in forward that is in fp16, or would be."""
        self._in_fp32 = in_fp32
        self._marks: dict[int, frozenset[Finding]] = {}
        self._held = {
            _memory(t): (name, t) for name, t in (*model.named_parameters(), *model.named_buffers())
        }
        self._inputs: dict[int, str] = {}
        self._latest: frozenset[Finding] = frozenset()

    def start(self, part: Part) -> None:
        self._part = part
        self._inputs = {
            _memory(t): name for name, t in named_tensors(part.batch) if tensors.float_tensors(t)
        }
        for memory in self._inputs:
            self._marks.pop(memory, None)

    def causes_of(self, values: Any) -> list[Finding]:
        """The likeliest cause of each of these tensors that is not finite."""
        spoiled = [t for t in tensors.float_tensors(values) if not tensors.is_finite(t)]
        lineages = filter(None, map(self._stems_from, spoiled))
        return sorted({min(lineage, key=Finding.rank) for lineage in lineages}, key=Finding.rank)

    def latest_causes(self) -> list[Finding]:
        """Of the last non-finite value that was made or tested, which an exception may be about."""
        return sorted(self._latest, key=Finding.rank)[:1]

    def observe(self, call: _Call, func: Any, args: Any, kwargs: Any) -> Any:
        op = func.overloadpacket.__name__
        site = self.locator.site(op)
        if func.is_view:
            return call(func, args, kwargs)
        in_place = func._schema.is_mutable
        inputs = tensors.float_tensors((args, kwargs))
        before = map_tensors(torch.clone, (args, kwargs)) if in_place else (args, kwargs)
        try:
            result = call(func, args, kwargs)
        except Exception:
            self._note_tested(inputs)
            raise

        outputs, input_memory = tensors.float_tensors(result), set(map(_memory, inputs))
        if not outputs:
            self._note_tested(inputs)
        for index, output in enumerate(outputs):
            if _memory(output) not in input_memory:  # new memory, perhaps at an old address
                self._marks.pop(_memory(output), None)
            if "empty" in op:  # whatever the memory happens to hold stems from nothing
                self._marks[_memory(output)] = frozenset()
                continue
            low, high = tensors.extremes(output)
            if math.isfinite(low) and math.isfinite(high):
                if not site.is_backward and (self._in_fp32 or output.dtype == torch.float16):
                    self._note_peak(site, low, high)
                continue
            if index and not site.is_backward and tensors.is_finite(outputs[0]):
                # A kernel's workspace, such as CTC's table of log-probabilities.
                causes = self._new(Finding(Origin("forward", site.module, op, site.source)), True)
            else:
                causes = self._explain(
                    site, inputs, before, output, _rerun(call, func, before, index)
                )
            kept = self._marks.get(_memory(output), frozenset())
            self._marks[_memory(output)] = causes | kept
            self._note_latest(causes)
        return result

    def _note_tested(self, inputs: list[Tensor]) -> None:
        for tensor in inputs:
            if not tensors.is_finite(tensor):
                self._note_latest(self._stems_from(tensor))

    def _note_latest(self, causes: frozenset[Finding]) -> None:
        self._latest = frozenset(f for f in causes if not f.is_intended) or self._latest

    def _note_peak(self, site: Site, low: float, high: float) -> None:
        # In fp32 a large negative result of a matmul is no mask, but an overflow to come.
        is_mask = low < _MASK_CONSTANT and not (self._in_fp32 and site.op in ("mm", "addmm"))
        peak = high if is_mask else max(high, -low)
        if peak > FP16_MAX / 2 and not self._in_fp32:
            self.near_limit.append(site)
        if site.module:
            self.peaks[site.module] = max(peak, self.peaks.get(site.module, 0.0))

    def _explain(
        self,
        site: Site,
        inputs: list[Tensor],
        before: Any,
        output: Tensor,
        count_with_only: Callable[[Tensor | None], int],
    ) -> frozenset[Finding]:
        suspects = [
            (values, self._stems_from(tensor))
            for tensor, values in zip(inputs, tensors.float_tensors(before), strict=True)
            if not tensors.is_finite(values)
        ]
        lineages = {findings for _, findings in suspects}
        causes: frozenset[Finding] = frozenset().union(*lineages)
        makes_its_own = not causes
        if len(lineages) > 1 or any(finding.is_intended for finding in causes):
            # Which inputs matter? Run the operation again with the others made finite.
            own = count_with_only(None)
            causes = (
                frozenset().union(*(f for t, f in suspects if count_with_only(t) > own)) or causes
            )
            makes_its_own = own > 0
        if any(not finding.is_intended for finding in causes):
            return causes

        holds_nan = math.isnan(tensors.extremes(output)[0])
        may_be_mask = not (holds_nan or site.is_backward)
        if causes and may_be_mask and not makes_its_own:
            return causes
        finding = Finding.at(site, before, output)
        finding.rows = spoiled_rows(output, self._part)
        if site.op == "_ctc_loss" and not site.is_backward:
            finding.shortfalls = ctc_shortfalls(before[0], self._part.first_row)
        is_written_in = any(
            type(a) is float and a == -math.inf for a in (*before[0], *before[1].values())
        )
        return self._new(finding, is_intended=may_be_mask and is_written_in)

    def _stems_from(self, tensor: Tensor) -> frozenset[Finding]:
        memory = _memory(tensor)
        if memory not in self._marks:  # no traced operation wrote it
            is_mask, output = tensors.only_minus_infinity(tensor), tensors.summary(tensor)
            if memory in self._held:
                name, held = self._held[memory]
                origin = Origin("weights", name.rpartition(".")[0], tensor=name, output=output)
                is_mask &= not (isinstance(held, nn.Parameter) and held.ndim > 1)
            else:
                name = self._inputs.get(memory, "a tensor from outside the model and the batch")
                origin = Origin("input", tensor=name, output=output)
                is_mask &= memory not in self._inputs or tensors.is_additive_mask(tensor)
            self._marks[memory] = self._new(Finding(origin), is_mask)
        return self._marks[memory]

    def _new(self, finding: Finding, is_intended: bool) -> frozenset[Finding]:
        finding.is_intended, finding.order = is_intended, len(self.findings)
        self.findings.append(finding)
        return frozenset([finding])


def _rerun(call: _Call, func: Any, inputs: Any, index: int) -> Callable[[Tensor | None], int]:
    def count_with_only(spared: Tensor | None) -> int:
        """The non-finite outputs, if every input but `spared` is made finite."""

        def copied(tensor: Tensor) -> Tensor:
            is_spared = tensor is spared or not tensors.float_tensors(tensor)
            change = torch.clone if is_spared else lambda t: t.nan_to_num(1.0, 1.0, 1.0)
            is_strict = is_fused_attention(func)
            return tensors.with_same_strides(change, tensor) if is_strict else change(tensor)

        output = tensors.float_tensors(call(func, *map_tensors(copied, inputs)))[index]
        return int((~output.isfinite()).sum())

    return count_with_only


def _memory(tensor: Tensor) -> int:
    """The same for a tensor and its views."""
    return tensor.untyped_storage().data_ptr()
