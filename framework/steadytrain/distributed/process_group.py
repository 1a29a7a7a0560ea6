"""Join the processes that torchrun or Slurm started."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed

from steadytrain.distributed.device import ParallelConfig, pick_device
from steadytrain.distributed.ranks import ALONE, Ranks, in_contact
from steadytrain.errors import MachineError


@contextmanager
def joined(config: ParallelConfig) -> Iterator[Ranks]:
    """Join the other processes that torchrun's variables describe, if there are any."""
    if distributed.is_available() and distributed.is_initialized():
        yield Ranks.of(None, pick_device(config))
        return
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ALONE
        return
    device = pick_device(config)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # under torchrun the process is this run's, and has one GPU
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(minutes=config.timeout_minutes)
    with in_contact():
        store, rank, size = _fresh_store(timeout)
    try:
        distributed.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timeout
        )
    except RuntimeError as error:
        raise MachineError(
            "The processes met at MASTER_ADDR, but could not connect to each other. They exchange "
            "messages over gloo, also beside NCCL, so every node must reach every other by TCP. "
            "Set GLOO_SOCKET_IFNAME to the interface that joins the nodes, such as eth0. Also "
            f"check the firewall and each node's log. torch says: {str(error).splitlines()[0]}"
        ) from None
    ranks = Ranks(rank, size)
    yield ranks
    ranks.sync()  # torchrun may end the main process as soon as another exits
    distributed.destroy_process_group()
    # FSDP keeps gloo's threads alive. One that frees the last message while Python exits aborts
    # the process (pytorch issue 190489), and torch offers no way to wait for it.
    time.sleep(0.2)


@contextmanager
def all_have(text: str, config: ParallelConfig) -> Iterator[bool]:
    """Whether each process gives the same text. This needs no device, and makes no group."""
    with in_contact():
        store, rank, size = _fresh_store(timedelta(minutes=config.timeout_minutes))
        store.set(f"text{rank}", text)
        texts = set(store.multi_get([f"text{other}" for other in range(size)]))
    yield len(texts) == 1  # the store lives in rank 0, which must keep it for the others


def _fresh_store(timeout: timedelta) -> "tuple[distributed.Store, int, int]":
    """An empty store that all processes share, this one's rank, and their number.

    torchrun keeps its store over restarts, so a quick process would read a dead one's address. Its
    count of restarts cannot name a fresh part: only the node that failed counts one.
    """
    shared, rank, size = next(distributed.rendezvous("env://", timeout=timeout))
    shared.set_timeout(timeout)
    lobby = distributed.PrefixStore("steadytrain", shared)
    ticket = lobby.add("tickets", 1)
    if rank == 0:
        name = f"start{ticket}"
        _answer_tickets(lobby, name, size - 1, timeout)
    else:
        name = lobby.get(f"answer{ticket}").decode()
        lobby.add(f"{name}.joined", 1)
    return distributed.PrefixStore(name, lobby), rank, size


def _answer_tickets(lobby: "distributed.Store", name: str, others: int, timeout: timedelta) -> None:
    answered, deadline = 0, time.monotonic() + timeout.total_seconds()
    while (arrived := lobby.add(f"{name}.joined", 0)) < others:
        if time.monotonic() > deadline:
            raise RuntimeError(f"{others - arrived} of the processes did not start")
        issued = lobby.add("tickets", 0)
        for ticket in range(answered + 1, issued + 1):
            lobby.set(f"answer{ticket}", name)
        answered = issued
        time.sleep(0.01)
