"""Bring what an earlier release stored to today's layout. Each file passes here as it is read.

The guard upgrades its own state, which other libraries store too: see `upgraded_state`.
"""

from typing import Any

Values = dict[str, Any]


def config(values: Values) -> Values:
    data = values.get("data") or {}
    if "valid_share" in data and "max_held_out" not in data:
        # 0.1.0 had no cap. This is what its command would give today, so that is no change.
        values["data"] = data | {"max_held_out": 1000 if data["valid_share"] == 0.05 else None}
    return values


def assets(values: Values) -> Values:
    if "training_samples" in values:  # 0.1.0 drew its held-out set and its noise by position
        values.setdefault("training_data", {"by_position": True, "noise_by_name": False})
    return values


def state(values: Values) -> Values:
    """Of a checkpoint."""
    values = values if "guard" in values else _with_guard(dict(values))
    values["assets"] = assets(values["assets"])
    if "baseline" in values:  # 0.2.0 judged a run by its loss alone, which no longer compares
        values["baseline"].setdefault("measure", None)
    if row := values["progress"].get("unreported"):
        row.setdefault("decodes", True)
    return values


def summary(values: Values) -> Values:
    since_0_1: Values = {"outcome": "", "monitor": None, "higher_is_better": False, "epochs": 0}
    since_0_1 |= {"notes": {}, "stopped": None, "rescues": [], "blow_up": None}
    since_0_2: Values = {"before_training": {}, "chance": None}
    since_0_2 |= {"has_no_output": False, "collapse": None}
    return since_0_1 | since_0_2 | values


def incident_step(values: Values) -> Values:
    return {"redrawn": [], "cudnn_attention": True} | values


def incident_report(values: Values) -> Values:
    return {"blame": "samples"} | values if values.get("samples") else values


def _with_guard(stored: Values) -> Values:
    """0.1.0 stored in six parts what is now the guard's state, which has a version of its own."""
    ledger = stored.pop("ledger")
    stored["guard"] = {
        "format_version": 1,
        "steps": stored["progress"]["step"],
        "loss_scale": stored.pop("loss_scale"),
        "policy": {
            "spikes": stored.pop("spikes"),
            "divergence": stored.pop("divergence"),
            "rollbacks": ledger["counts"]["rollbacks"],
            **stored.pop("recovery"),
        },
        "counts": ledger["counts"],
        "healed": stored.pop("clinic")["healed"],
    }
    stored["recorder"] = stored["recorder"] | {"window": ledger["window"]}
    stored["unreadable"] = {"problems": ledger["unreadable"]}
    return stored
