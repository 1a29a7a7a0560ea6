"""The processes of a run, and the messages between them."""

import json
from collections.abc import Callable, Iterator, Sequence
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
_CPU = torch.device("cpu")


@dataclass
class Ranks:
    """Every rank must make the same calls in the same order. Values are as in checkpoints."""

    rank: int = 0
    size: int = 1
    group: Any = None
    """None: all processes."""
    device: torch.device = _CPU
    """Where messages are exchanged."""
    own_news: Callable[[], Any] = lambda: None
    """Gives a value to send along with every message, which saves a message of its own."""
    news: Sequence[Any] = ()
    """Each rank's `own_news`, as of the last message."""
    held_failure: BaseException | None = None
    """What `holding` has caught, and the next message will raise."""
    shared_failure: BaseException | None = None
    """What was raised on all ranks at once. After it, they can still exchange messages."""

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
        message = _encode([value, self.own_news(), failure_message(self.held_failure)])
        # The length leads, so one exchange is enough unless some message is long.
        framed = len(message).to_bytes(8) + message
        received = self._exchange(framed, _USUAL_MESSAGE_BYTES)
        ends = [8 + int.from_bytes(frame[:8]) for frame in received]
        if max(ends) > _USUAL_MESSAGE_BYTES:
            received = self._exchange(framed, max(ends))
        parts = [_decode(frame[8:end]) for frame, end in zip(received, ends, strict=True)]
        values, self.news, failures = zip(*parts, strict=True)
        mine, self.held_failure = self.held_failure, None
        self.raise_on_all(mine, failures)
        return list(values)

    def sync(self) -> None:
        """Exchange the news, and raise any failure that a rank holds."""
        self.gather(None)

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
    def holding(self) -> Iterator[None]:
        """For work with no messages in it. If it fails, so do all ranks, at their next message."""
        try:
            yield
        except FAILURES as error:
            if self.size == 1:
                raise
            self.held_failure = self.held_failure or error

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work with no messages in it. If it fails on one rank, it fails on all."""
        with self.holding():
            yield
        self.sync()

    def raise_on_all(self, mine: BaseException | None, failures: Sequence[Any]) -> None:
        """`failures` holds each rank's `failure_message`. Raises the gravest, if there is one."""
        if not any(failures):
            return
        rank = max((r for r in range(self.size) if failures[r]), key=lambda r: failures[r][0])
        status, text = failures[rank]
        if mine is None or (isinstance(mine, Stopped) and status):
            kind = InputError if status == InputError.exit_status else MachineError
            mine = kind(f"On rank {rank}: {text}") if status else Stopped(text)
        self.shared_failure = mine
        raise mine

    def _exchange(self, message: bytes, length: int) -> list[bytes]:
        mine = _padded(message, length).to(self.device)
        received = [torch.empty_like(mine) for _ in range(self.size)]
        with in_contact():
            distributed.all_gather(received, mine, self.group)
        return [part.cpu().numpy().tobytes() for part in received]


ALONE = Ranks()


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


def _padded(message: bytes, length: int) -> Tensor:
    return torch.from_numpy(np.frombuffer(message[:length].ljust(length), np.uint8).copy())


def _encode(value: Any) -> bytes:
    plain, tensors = split_state({"value": value})
    copies = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}
    return json.dumps(plain).encode() + b"\n" + (safetensors.torch.save(copies) if copies else b"")


def _decode(message: bytes) -> Any:
    text, _, packed = message.partition(b"\n")
    return join_state(text, safetensors.torch.load(packed) if packed else {})["value"]
