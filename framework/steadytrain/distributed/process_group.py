"""Where the processes of one start find each other."""

import time
from datetime import timedelta

from torch import distributed


def fresh_store(timeout: timedelta) -> "tuple[distributed.Store, int, int]":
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
