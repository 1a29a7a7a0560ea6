"""Choose the validation samples once, and find the same ones at each later launch."""

import base64
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from steadytrain.batching.config import DataConfig
from steadytrain.batching.dataset import Dataset
from steadytrain.batching.identity import Identities, hashed
from steadytrain.errors import InputError

log = logging.getLogger(__name__)


def hold_out(
    dataset: Dataset, identities: Identities | None, config: DataConfig, record: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """The indices for training and for validation. The choice is kept in `record`, as JSON.

    A unit is a sample or a group, and each side gets at least one.
    """
    is_grouped = dataset.groups is not None
    names: Sequence[Any] = range(len(dataset))
    if dataset.groups is not None:
        units, names = hashed(map(str, dataset.groups)), np.asarray(dataset.groups).tolist()
    elif identities and not record.get("by_position"):
        units, names = identities.hashes, identities.names
    else:
        units = np.arange(len(dataset), dtype=np.uint64)
    settings = [config.valid_share, config.split_seed, is_grouped]
    held = _found_again(units, record["held_out"]) if record.get("settings") == settings else None
    if held is None:
        if "held_out" in record:
            log.warning(
                "The held-out samples are gone, or their settings have changed. Those that are "
                "held out now may have been trained on. For a fair score, set data.valid."
            )
        cap = None if record.get("by_position") else config.max_held_out
        chosen = _chosen(units, names, config, cap, is_grouped)
        held = np.isin(units, chosen)
        record |= {"settings": settings, "cap": cap, "held_out": _packed(chosen)}
        if identities and not is_grouped and record.get("by_position"):
            by_name = np.isin(identities.hashes, identities.hashes[held])
            if np.array_equal(by_name, held):  # so from now on it can be found by name
                record |= {
                    "by_position": False,
                    "held_out": _packed(np.unique(identities.hashes[held])),
                }
    valid = np.flatnonzero(held)
    if is_grouped and (cap := record["cap"]) and len(valid) > cap:
        log.warning(
            "The held-out group has %d samples. data.max_held_out=%d are scored, and the rest are "
            "not used.",
            *(len(valid), cap),
        )
        keys = identities.hashes[valid] if identities else valid
        valid = np.sort(valid[np.argsort(keys, kind="stable")[:cap]])
    return np.flatnonzero(~held), valid


def _packed(units: np.ndarray) -> str:
    return base64.b64encode(units.astype("<u8").tobytes()).decode()


def _found_again(units: np.ndarray, stored: str) -> np.ndarray | None:
    chosen = np.frombuffer(base64.b64decode(stored), "<u8")
    held = np.isin(units, chosen)
    if held.all() or not held.any():
        return None
    if gone := len(chosen) - len(np.unique(units[held])):
        log.warning(
            "%d of the %d held-out samples or groups are gone. If they were only renamed, they now "
            "count as training data.",
            *(gone, len(chosen)),
        )
    return held


def _chosen(
    units: np.ndarray, names: Sequence[Any], config: DataConfig, cap: int | None, is_grouped: bool
) -> np.ndarray:
    distinct, firsts, sizes = np.unique(units, return_index=True, return_counts=True)
    if len(distinct) < 2:
        unit = "speaker or group" if is_grouped else "sample"
        raise InputError(
            f"The training data has one {unit}, so none can be held out. Set data.valid."
        )
    their_names = [names[index] for index in firsts.tolist()]
    in_order = sorted(range(len(distinct)), key=their_names.__getitem__)
    if isinstance(their_names[0], str) and not is_grouped:  # so that 9 comes before 10
        in_order.sort(key=lambda unit: len(their_names[unit]))
    count = min(max(round(config.valid_share * len(distinct)), 1), len(distinct) - 1)
    drawn = np.random.default_rng(config.split_seed).permutation(in_order)[:count]
    if cap:
        drawn = drawn[: max(np.searchsorted(sizes[drawn].cumsum(), cap, side="right"), 1)]
    return distinct[drawn]
