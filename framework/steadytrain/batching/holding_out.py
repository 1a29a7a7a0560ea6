"""Choose the validation samples once, and find the same ones at each later launch."""

import base64
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from steadytrain.batching.config import DataConfig
from steadytrain.batching.dataset import Dataset
from steadytrain.batching.identity import Groups, Identities, among
from steadytrain.batching.mixing import Runs
from steadytrain.errors import InputError

log = logging.getLogger(__name__)


def hold_out(
    dataset: Dataset, identities: Identities | None, config: DataConfig, record: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """The indices for training and for validation. The choice is kept in `record`, as JSON.

    A unit is a sample or a group, and each side gets at least one.
    """
    groups = None if dataset.groups is None else Groups.of(dataset.groups)
    is_grouped = groups is not None
    names: Sequence[Any] | None = range(len(dataset))
    if groups is not None:
        units = groups.hashes()[groups.numbers]
    elif identities and not record.get("by_position"):
        units, names = identities.hashes, identities.names
    else:
        units = np.arange(len(dataset), dtype=np.uint64)
    settings = [config.valid_share, config.split_seed, is_grouped]
    held = _found_again(units, record["held_out"]) if record.get("settings") == settings else None
    if held is None:
        if "held_out" in record:
            raise InputError(
                "The held-out samples are gone, or their settings have changed, and any others may "
                "have been trained on. Restore them, or set data.valid."
            )
        cap = None if record.get("by_position") else config.max_held_out
        if groups is not None:
            chosen = _drawn(
                groups.hashes(), groups.names, np.bincount(groups.numbers), config, cap, True
            )
        elif names is None or _row_groups_exceed_buffer(dataset, config):
            chosen = _lowest(units, dataset, config, cap)
        else:
            distinct, firsts, sizes = np.unique(units, return_index=True, return_counts=True)
            chosen = _drawn(
                distinct, [names[n] for n in firsts.tolist()], sizes, config, cap, False
            )
        held = among(units, chosen)
        record |= {"settings": settings, "cap": cap, "held_out": packed(chosen)}
        if identities and not is_grouped and record.get("by_position"):
            by_name = np.isin(identities.hashes, identities.hashes[held])
            if np.array_equal(by_name, held):  # so from now on it can be found by name
                record |= {
                    "by_position": False,
                    "held_out": packed(np.unique(identities.hashes[held])),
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


def packed(units: np.ndarray) -> str:
    return base64.b64encode(units.astype("<u8").tobytes()).decode()


def unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")


def _found_again(units: np.ndarray, stored: str) -> np.ndarray | None:
    chosen = unpacked(stored)
    held = among(units, chosen)
    if held.all() or not held.any():
        return None
    if gone := len(chosen) - len(np.unique(units[held])):
        log.warning(
            "%d of the %d held-out samples or groups are gone. If they were only renamed, they now "
            "count as training data.",
            *(gone, len(chosen)),
        )
    return held


def _count(units: int, config: DataConfig, unit: str = "sample") -> int:
    if units < 2:
        raise InputError(
            f"The training data has one {unit}, so none can be held out. Set data.valid."
        )
    return min(max(round(config.valid_share * units), 1), units - 1)


def _drawn(
    units: np.ndarray,
    names: Sequence[Any],
    sizes: np.ndarray,
    config: DataConfig,
    cap: int | None,
    is_grouped: bool,
) -> np.ndarray:
    """From distinct units, each with its name and its number of samples."""
    count = _count(len(units), config, "speaker or group" if is_grouped else "sample")
    in_order = sorted(range(len(units)), key=names.__getitem__)
    if isinstance(names[0], str) and not is_grouped:  # so that 9 comes before 10
        in_order.sort(key=lambda unit: len(names[unit]))
    drawn = np.random.default_rng(config.split_seed).permutation(in_order)[:count]
    if cap:
        drawn = drawn[: max(np.searchsorted(sizes[drawn].cumsum(), cap, side="right"), 1)]
    return units[drawn]


def _lowest(units: np.ndarray, dataset: Dataset, config: DataConfig, cap: int | None) -> np.ndarray:
    """For a large corpus: the samples that a seeded hash puts first, which needs no sorting."""
    count = min(_count(len(units), config), cap or len(units))
    rng = np.random.default_rng(config.split_seed)
    if _row_groups_exceed_buffer(dataset, config):  # or each might cost a row group to validate
        runs, near = Runs.of(np.arange(len(units)), dataset.blocks).shuffled(rng), []
        for window in runs.windows(config.shuffle_mb * 1e6):
            near.append(window)
            if sum(map(len, near)) >= count:
                break
        units = units[np.concatenate(near)]
    keys = units * (rng.integers(2**64, dtype=np.uint64) | np.uint64(1))
    return np.unique(units[keys <= np.partition(keys, count - 1)[count - 1]])


def _row_groups_exceed_buffer(dataset: Dataset, config: DataConfig) -> bool:
    if (blocks := dataset.blocks) is None or not (in_groups := blocks.ids < 0).any():
        return False
    return bool(Runs.of(np.flatnonzero(in_groups), blocks).sizes.sum() > config.shuffle_mb * 1e6)
