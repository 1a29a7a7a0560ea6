"""Bring the training state of an earlier release's checkpoint to today's layout."""

from typing import Any


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    return state if "guard" in state else _with_guard(dict(state))


def _with_guard(state: dict[str, Any]) -> dict[str, Any]:
    """0.1.0 stored in six parts what is now the guard's state, which has a version of its own."""
    ledger = state.pop("ledger")
    state["guard"] = {
        "format_version": 1,
        "steps": state["progress"]["step"],
        "loss_scale": state.pop("loss_scale"),
        "policy": {
            "spikes": state.pop("spikes"),
            "divergence": state.pop("divergence"),
            "rollbacks": ledger["counts"]["rollbacks"],
            **state.pop("recovery"),
        },
        "counts": ledger["counts"],
        "healed": state.pop("clinic")["healed"],
    }
    state["recorder"] = state["recorder"] | {"window": ledger["window"]}
    state["unreadable"] = {"problems": ledger["unreadable"]}
    return state
