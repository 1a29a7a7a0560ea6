"""What a replay does around each operation."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from steadytrain.doctor import tensors
from steadytrain.doctor.arithmetic import Arithmetic, is_fused_attention
from steadytrain.doctor.outcome import Outcome
from steadytrain.doctor.preservation import WeightBackups
from steadytrain.doctor.randomness import RandomTape
from steadytrain.doctor.report import Origin
from steadytrain.doctor.sites import source_line
from steadytrain.errors import InputError

_aten = torch.ops.aten
_CTC_LOSSES = {_aten._ctc_loss, _aten._cudnn_ctc_loss}
_CHOICES = {_aten.topk, _aten.argmax, _aten.sort, _aten.multinomial}
_LOG_SUM_TOLERANCE = 0.1  # bf16 log-probabilities of thousands of classes are within 0.03


class NeedsOtherRanks(InputError):
    """One rank replays alone, so a collective operation would wait for the others for ever."""


class ReplayMode(TorchDispatchMode):
    """One mode for all the jobs, because each mode adds its overhead to every operation."""

    def __init__(
        self, tape: RandomTape, arithmetic: Arithmetic, backups: WeightBackups, outcome: Outcome
    ) -> None:
        super().__init__()
        self._tape, self._arithmetic, self._backups = tape, arithmetic, backups
        self._outcome, self._tracer = outcome, outcome.tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("c10d", "_c10d_functional"):
            raise NeedsOtherRanks("the forward or backward pass exchanges data between ranks")
        if func._schema.is_mutable:
            self._backups.before(func, args, kwargs)
        if self._tracer:
            result = self._tracer.observe(self._call, func, args, kwargs)
        else:
            result = self._call(func, args, kwargs)
        if not func.is_view and torch._C._current_autograd_node() is None:
            self._note_forward(func, args, result)
        return result

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags or is_fused_attention(func):
            return self._tape.call(self._arithmetic.call, func, args, kwargs)
        return self._arithmetic.call(func, args, kwargs)

    def _note_forward(self, func: Any, args: Any, result: Any) -> None:
        outcome, packet = self._outcome, func.overloadpacket
        outcome.flops.count(func, args, result)
        outcome.is_routed |= packet in _CHOICES
        if packet in _CTC_LOSSES and (total := _probability_sum(args[0], args[2])) is not None:
            summary = tensors.summary(args[0])
            origin = Origin("forward", None, packet.__name__, source_line(), inputs=(summary,))
            outcome.unnormalised_ctc = origin, total


class CompiledMode(ReplayMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # under any other mode, torch.compile runs the model eagerly


def _probability_sum(log_probs: Tensor, frames: Any) -> float | None:
    """That of a typical frame, unless it is 1. Padding may hold anything."""
    log_sums = log_probs.detach().float().logsumexp(-1).cpu()
    log_sums = log_sums[torch.arange(len(log_sums))[:, None] < torch.as_tensor(frames).cpu()]
    is_off = log_sums.abs().nanmean() > _LOG_SUM_TOLERANCE
    return float(log_sums.nanmedian().exp()) if is_off else None
