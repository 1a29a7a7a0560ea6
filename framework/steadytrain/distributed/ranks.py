"""The processes of a run, and the messages between them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, distributed

from steadytrain._util.files import join_state, split_state
from steadytrain._util.signals import Stopped
from steadytrain.errors import InputError, MachineError, describe

FAILURES = (Exception, SystemExit, Stopped)
"""What one rank tells the others of, so that they stop too."""
_USUAL_MESSAGE_BYTES = 4096
_SHARED = "is_on_all_ranks"
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order. Values are as in checkpoints."""

    rank: int = 0
    size: int = 1
    group: Any = None
    """None: all processes."""
    device: torch.device = _CPU
    """Where messages are exchanged."""

    @classmethod
    def of(cls, group: Any, device: torch.device) -> "Ranks":
        """Of a process group that the user made, which may have NCCL and no backend for the CPU."""
        has_cpu = "cpu:" in distributed.get_backend_config(group)
        rank, size = distributed.get_rank(group), distributed.get_world_size(group)
        return cls(rank, size, group, _CPU if has_cpu else device)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, on every rank. torch's `all_gather_object` would unpickle."""
        if self.size == 1:
            return [value]
        message = _encode(value)
        # The length leads, so one exchange is enough unless some message is long.
        framed = len(message).to_bytes(8) + message
        received = self._exchange(framed, _USUAL_MESSAGE_BYTES)
        ends = [8 + int.from_bytes(frame[:8]) for frame in received]
        if max(ends) > _USUAL_MESSAGE_BYTES:
            received = self._exchange(framed, max(ends))
        return [_decode(frame[8:end]) for frame, end in zip(received, ends, strict=True)]

    def share(self, value: Any, source: int = 0) -> Any:
        """One rank's value, on every rank."""
        if self.size == 1:
            return value
        message = _encode(value) if self.rank == source else b""
        payload = _padded(message, self.gather(len(message))[source]).to(self.device)
        with in_contact():
            distributed.broadcast(payload, group=self.group, group_src=source)
        return _decode(payload.cpu().numpy().tobytes())

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work with no messages in it. If it fails on one rank, it fails on all."""
        mine: BaseException | None = None
        try:
            yield
        except FAILURES as error:
            mine = error
        raise_on_all(mine, self.gather(failure_message(mine)))

    def _exchange(self, message: bytes, length: int) -> list[bytes]:
        mine = _padded(message, length).to(self.device)
        received = [torch.empty_like(mine) for _ in range(self.size)]
        with in_contact():
            distributed.all_gather(received, mine, self.group)
        return [part.cpu().numpy().tobytes() for part in received]


ALONE = Ranks()


def is_on_all_ranks(error: BaseException) -> bool:
    """Then the ranks can still exchange messages."""
    return _SHARED in vars(error)


@contextmanager
def in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise MachineError(
            "Another process of the run ended, or was silent for trainer.timeout_minutes. Launch "
            f"the same command again to resume. torch says: {str(error).splitlines()[0]}"
        ) from None


def failure_message(error: BaseException | None) -> tuple[int, str] | None:
    """The exit status that it calls for, and its text."""
    if error is None:
        return None
    if isinstance(error, Stopped):
        return 0, str(error)
    return getattr(error, "exit_status", MachineError.exit_status), describe(error)


def raise_on_all(mine: BaseException | None, failures: list[Any]) -> None:
    """`failures` holds each rank's `failure_message`. Raises the gravest, if there is one."""
    if not any(failures):
        return
    rank = max((r for r, failure in enumerate(failures) if failure), key=lambda r: failures[r][0])
    status, text = failures[rank]
    if mine is None or (isinstance(mine, Stopped) and status):
        kind = InputError if status == InputError.exit_status else MachineError
        mine = kind(f"On rank {rank}: {text}") if status else Stopped(text)
    vars(mine)[_SHARED] = True
    raise mine


def _padded(message: bytes, length: int) -> Tensor:
    return torch.from_numpy(np.frombuffer(message[:length].ljust(length), np.uint8).copy())


def _encode(value: Any) -> bytes:
    plain, tensors = split_state({"value": value})
    copies = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}
    return json.dumps(plain).encode() + b"\n" + (safetensors.torch.save(copies) if copies else b"")


def _decode(message: bytes) -> Any:
    text, _, packed = message.partition(b"\n")
    return join_state(text, safetensors.torch.load(packed) if packed else {})["value"]
