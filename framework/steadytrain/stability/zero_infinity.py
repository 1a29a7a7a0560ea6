"""`zero_infinity` for any CTC loss, wherever it is called.

A loss beside the model runs outside every module, so no hook can reach it. But `nn.CTCLoss` and
`functional.ctc_loss` both look up `torch.ctc_loss`, which is replaced while a watch is active.
"""

import logging
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain._util.tensors import leaves_of

log = logging.getLogger(__name__)

torch_ctc_loss = torch.ctc_loss
_watches: list[weakref.ref["CtcWatch"]] = []


def ctc_frames_needed(tokens: Sequence[int]) -> int:
    """A frame for each token, and one for the blank between each pair of equal neighbours."""
    return len(tokens) + sum(first == second for first, second in pairwise(tokens))


def shortfalls(targets: Tensor, frames: Any, lengths: Any) -> dict[int, tuple[int, int]]:
    """The frames that each short row has and needs. Targets are padded or concatenated."""
    tokens = targets.tolist()
    frames, lengths = (torch.as_tensor(sizes).flatten().tolist() for sizes in (frames, lengths))
    if targets.ndim == 1:
        tokens = [tokens[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]
    needed = [ctc_frames_needed(row[:length]) for row, length in zip(tokens, lengths, strict=False)]
    pairs = enumerate(zip(frames, needed, strict=False))
    return {row: (had, need) for row, (had, need) in pairs if had < need}


class CtcWatch:
    """Intercepts every CTC loss while it is active."""

    def __init__(self) -> None:
        self.zeroed: list[tuple[int, list[int]]] = []
        """For each loss with rows too short to align: its batch size, and those rows."""

    def start(self) -> None:
        _watches.append(weakref.ref(self, _forget))
        torch.ctc_loss = _ctc_loss  # type: ignore[assignment]

    def remove(self) -> None:
        for reference in [reference for reference in _watches if reference() is self]:
            _forget(reference)

    def takes(self, log_probs: Tensor) -> bool:
        return True

    def note(self, size: int, rows: list[int]) -> None:
        self.zeroed.append((size, rows))


class ModelCtcWatch(CtcWatch):
    """Intercepts only one model's losses, until it is removed or the model is freed."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model, self._was_called, self.count = model, False, 0
        self.is_counting = True
        self._hook = model.register_forward_pre_hook(self._note_call)
        self.start()

    def __setstate__(self, state: dict[str, Any]) -> None:  # in a copy of the model
        vars(self).update(state)
        self.start()

    def remove(self) -> None:
        self._hook.remove()
        super().remove()

    def takes(self, log_probs: Tensor) -> bool:
        """Without an autograd graph, as in validation, it claims the loss after a model call."""
        follows_call, self._was_called = self._was_called, False
        if not log_probs.requires_grad:
            return follows_call
        return not leaves_of(log_probs).isdisjoint(self._model.parameters())

    def note(self, size: int, rows: list[int]) -> None:
        if not self.is_counting:
            return
        if not self.count:
            log.warning(
                "stability.zero_infinity left rows %s out of a CTC loss: they have too few frames. "
                "`zeroed_samples` on the guards counts these and later ones.",
                rows,
            )
        self.count += len(rows)

    def _note_call(self, module: nn.Module, args: Any) -> None:
        self._was_called = True


@contextmanager
def watching_ctc() -> Iterator[CtcWatch]:
    watch = CtcWatch()
    watch.start()
    try:
        yield watch
    finally:
        watch.remove()


def _forget(reference: weakref.ref[CtcWatch]) -> None:
    _watches[:] = [other for other in _watches if other is not reference]
    if not _watches and torch.ctc_loss is _ctc_loss:
        torch.ctc_loss = torch_ctc_loss


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    watches = filter(None, [reference() for reference in reversed(_watches)])
    watch = None if zero_infinity else next((w for w in watches if w.takes(log_probs)), None)
    # Decided by length: in any other batch, an infinite loss is a fault, and has to show.
    if watch and (rows := list(shortfalls(targets, input_lengths, target_lengths))):
        watch.note(log_probs.shape[1] if log_probs.ndim == 3 else 1, rows)
        zero_infinity = True
    lengths = input_lengths, target_lengths
    return torch_ctc_loss(log_probs, targets, *lengths, blank, reduction, zero_infinity)
