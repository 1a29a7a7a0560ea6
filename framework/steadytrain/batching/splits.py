"""Ask a recipe for its data, hold out a validation share where it has none, and notice changes."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any, Protocol, TypeVar

import numpy as np

from steadytrain.batching.config import DataConfig
from steadytrain.batching.dataset import Dataset, SplitName
from steadytrain.batching.holding_out import hold_out, packed, unpacked
from steadytrain.batching.identity import Groups, Identities, among
from steadytrain.batching.mixing import by_corpus
from steadytrain.batching.order import Split
from steadytrain.batching.overlap import without_overlap
from steadytrain.batching.problems import Inspection, Problem, too_many_unreadable
from steadytrain.errors import InputError, warnings_hidden

log = logging.getLogger(__name__)

T = TypeVar("T")
DATA_ASSETS = _SIZE, _RECORD = "training_samples", "training_data"
"""The trainer's own entries among a recipe's assets."""
_SOURCE = "source_of_warm_start"  # there only until the data is read
_KEPT_IN_EXPORT = ("by_position", "noise_by_name", "depth", "settings", "cap", "held_out")
_WITNESSES = 256


class DataSource(Protocol):
    config: Any
    assets: dict[str, Any]

    def dataset(self, split: SplitName) -> Dataset | None: ...

    def inspect(self, split: SplitName) -> Inspection | None: ...


def split_names(data: DataConfig) -> list[str]:
    return ["train", "valid", "test", *(f"test/{name}" for name in data.test_sets or ())]


def ask_for(read: Callable[[Any], T], data: DataConfig, split: str) -> T:
    """A recipe knows three splits. It is asked for a named test set as if that were `data.test`."""
    kind, _, name = split.partition("/")
    if not name:
        return read(kind)
    usual, vars(data)["test"] = data.test, (data.test_sets or {})[name]
    try:
        return read(kind)
    finally:
        vars(data)["test"] = usual


def load_splits(recipe: DataSource, names: Iterable[str]) -> dict[str, Split]:
    """Those of the named splits that exist. Training data is read only if it is needed."""
    datasets = {name: ask_for(recipe.dataset, recipe.config.data, name) for name in names}
    holds_out = "valid" in datasets and datasets["valid"] is None
    train = (
        recipe.dataset("train") if holds_out and "train" not in datasets else datasets.get("train")
    )
    if train is None and holds_out:
        raise InputError("The recipe has no training data. Set data.train.")
    splits, identities = dict[str, Split](), dict[str, Identities | None]()
    has_begun = knows_its_data(recipe.assets)
    if train is not None:
        splits, found = _of_training_data(recipe, train, holds_out)
        identities = dict.fromkeys(splits, found)
    for name, dataset in datasets.items():
        if name != "train" and dataset is not None:
            identities[name] = Identities.of(dataset)
            splits[name] = _for_scoring(recipe, _whole(recipe, dataset), identities[name])
    if train is not None and "train" in datasets:
        splits = without_overlap(splits, identities, recipe.config.data, has_begun)
        splits["train"] = _weighted(splits["train"], recipe.config.data)
        train.training_indices = np.sort(splits["train"].indices)
    return {name: splits[name] for name in datasets if name in splits}


def inherit_split(recipe: DataSource, config: Mapping[str, Any], assets: Mapping[str, Any]) -> None:
    """For a new run, from the run that it starts from: what that held out, and what it did not."""
    earlier = assets.get(_RECORD, {})
    data, now = config.get("data", {}), recipe.config.data.model_dump(mode="json")
    source = {key: earlier[key] for key in ("depth", "witnesses") if key in earlier}
    if "held_out" in earlier and not earlier.get("by_position"):
        source |= {"held_out": earlier["held_out"], "is_grouped": earlier["settings"][2]}
    is_same_path = _SIZE in assets and all(data.get(k) == now[k] for k in ("train", "root"))
    keys = ("valid", "valid_share", "split_seed", "hold_out")
    by_position = earlier.get("by_position", True)
    if (by_position or "depth" not in earlier) and all(data.get(k) == now.get(k) for k in keys):
        source |= {"size_by_position": assets.get(_SIZE), "by_position": by_position}
    recipe.assets[_SOURCE] = source | {"is_same_path": is_same_path}


def knows_its_data(assets: Mapping[str, Any]) -> bool:
    """Whether a model's config names the data that it was trained on. An export's does not."""
    return _SIZE in assets


def assets_for_export(assets: dict[str, Any], keeps_data: bool) -> dict[str, Any]:
    """Without the trainer's entries, except the hashes that keep a warm start's validation fair."""
    if keeps_data:  # the recipe's bundled corpus
        return assets
    kept, record = (
        {k: v for k, v in assets.items() if k not in DATA_ASSETS},
        assets.get(_RECORD, {}),
    )
    if "held_out" in record and not (record.get("by_position") or record["settings"][2]):
        kept[_RECORD] = {key: record[key] for key in _KEPT_IN_EXPORT if key in record}
    elif record:
        kept[_RECORD] = {"by_position": False, "noise_by_name": record.get("noise_by_name")}
    return kept


def _of_training_data(
    recipe: DataSource, dataset: Dataset, holds_out: bool
) -> tuple[dict[str, Split], Identities | None]:
    is_trained = not recipe.assets.keys().isdisjoint(DATA_ASSETS)
    source = recipe.assets.pop(_SOURCE, None)
    record = recipe.assets.setdefault(_RECORD, {"by_position": False, "noise_by_name": True})
    whole, identities = _whole(recipe, dataset), Identities.of(dataset, record.get("depth"))
    if source and holds_out:
        identities = _follow_source(source, record, dataset, identities, recipe.config.data)
    _note_changes(recipe, dataset, identities, holds_out)
    if not holds_out:
        return {"train": whole}, identities
    if is_trained and record["by_position"] and "held_out" not in record:
        log.info(
            "This run holds out by position, as release 0.1.0 did. That is fair only while "
            "data.train has the order that it was trained in, and data.valid was never set."
        )
    elif is_trained and "held_out" not in record:
        raise InputError(
            "This model was trained with nothing held out, so it has seen any sample that could be "
            "held out now. Set data.valid."
        )
    train, valid = hold_out(dataset, identities, recipe.config.data, record)
    scored = _for_scoring(recipe, replace(whole, indices=valid), identities)
    return {"train": replace(whole, indices=train), "valid": scored}, identities


def _follow_source(
    source: dict[str, Any],
    record: dict[str, Any],
    dataset: Dataset,
    identities: Identities | None,
    data: DataConfig,
) -> Identities | None:
    """A warm start holds out what its source did, or else nothing that its source has seen."""
    has_seen = source["is_same_path"]
    if has_seen and source.get("size_by_position") == len(dataset):  # so it is drawn as it was then
        record["by_position"] = source["by_position"]
        return identities
    if identities:
        as_then = Identities.of(dataset, source.get("depth")) or identities
        is_grouped = dataset.groups is not None
        units = as_then.hashes if dataset.groups is None else Groups.of(dataset.groups).hashes()
        unseen = among(units, unpacked(source.get("held_out", "")))
        if unseen.all():
            return identities
        if unseen.any() and source["is_grouped"] == is_grouped:
            log.info("The held-out set is that of run.init_from, which has not trained on it.")
            settings = [data.valid_share, data.split_seed, is_grouped]
            record |= {"settings": settings, "cap": data.max_held_out}
            record["held_out"] = source["held_out"]
            return as_then
        if "witnesses" in source:
            has_seen = among(as_then.marks(), unpacked(source["witnesses"])).any()
    if has_seen and (identities or data.train or data.root):
        raise InputError(
            "run.init_from was trained on samples of data.train, so a share of those would be no "
            "fair validation set. Set data.valid."
        )
    return identities


def _whole(recipe: DataSource, dataset: Dataset) -> Split:
    return Split.whole(dataset, recipe.config.data.shuffle_mb * 1e6)


def _weighted(split: Split, data: DataConfig) -> Split:
    if not (data.weights and isinstance(data.train, list)):
        return split
    if split.dataset.corpus_numbers is None:
        raise InputError(
            "This recipe's dataset has no corpus_numbers, so its corpora cannot be told apart. "
            "Set that attribute, or remove data.weights."
        )
    corpora = by_corpus(split.dataset, split.indices, len(data.train))
    for path, indices in zip(data.train, corpora, strict=True):
        if not len(indices):
            raise InputError(
                f"No sample of {path} is left to train on. Remove it from data.train and "
                "data.weights or, if its samples are all held out, set data.valid."
            )
    return replace(split, weights=data.weights)


def _for_scoring(recipe: DataSource, split: Split, identities: Identities | None) -> Split:
    if identities is None:
        return split
    is_by_name = recipe.assets.get(_RECORD, {}).get("noise_by_name")
    keys = identities.hashes if is_by_name else None
    probe = identities.probe(split.dataset, split.indices)
    return replace(
        split, noise_keys=keys, fingerprint=identities.fingerprint(split.indices) + probe
    )


def _note_changes(
    recipe: DataSource, dataset: Dataset, identities: Identities | None, holds_out: bool
) -> None:
    """Removing a bad sample and resuming is fair, unless that changes what is held out."""
    assets = recipe.assets
    record, size, now = assets[_RECORD], len(dataset), dict[str, Any]()
    if identities:
        now = {
            "depth": identities.depth,
            "samples": identities.fingerprint(),
            "order": identities.order(),
        }
        if dataset.groups is not None:
            groups = Groups.of(dataset.groups)
            now["groups"] = f"{identities.hashes @ groups.hashes()[groups.numbers]:016x}"
    differing = {key for key, value in now.items() if record.get(key, value) != value}
    if (before := assets.get(_SIZE, size)) != size:
        change = f"had {before} samples and now has {size}"
    elif "samples" in differing:
        change = "has as many samples as it had, but some files, transcripts or classes differ"
    elif "groups" in differing:
        change = "has the same samples, but some have other speakers or groups"
    else:
        change = "is the same, but in another order" if differing else ""
    if change:
        is_regrouped = "groups" in differing and "samples" not in differing
        is_safe = not holds_out or (identities and not (record["by_position"] or is_regrouped))
        if not (is_safe or recipe.config.run.accept_data_change):
            raise InputError(
                f"The training data has changed: it {change}, so samples that were trained on may "
                "now be held out. Restore it, or set data.valid and run.accept_data_change=true."
            )
        leak = "" if is_safe else ", and the held-out share may include samples it has trained on"
        log.warning("The training data has changed: it %s. Its batches change%s.", change, leak)
    assets[_SIZE] = size
    record |= now
    if identities:  # the same few in any corpus that has them, by which a warm start knows this one
        marks, count = identities.marks(), min(_WITNESSES, size)
        record["witnesses"] = packed(np.sort(np.partition(marks, count - 1)[:count]))


def check_data(recipe: DataSource) -> dict[str, Inspection]:
    found: dict[str, Inspection] = {}
    for split in split_names(recipe.config.data):
        try:
            if inspection := ask_for(recipe.inspect, recipe.config.data, split):
                found[split] = inspection
        except InputError as error:
            _refuse(found.setdefault(split, Inspection()), error)
    for (name, earlier), (_, later) in combinations(found.items(), 2):
        for content, source in later.contents.items():
            if content in earlier.contents:
                message = f"the same sample is in {name}, at {earlier.contents[content]}."
                message += " Training leaves that one out." * (name == "train")
                later.problems.add(Problem(source, "overlap", message))
    if not any(inspection.problems.refusals for inspection in found.values()):
        try:
            with warnings_hidden():  # all of those are among the problems
                _try_splits(recipe, found)
        except InputError as error:
            _refuse(found.setdefault("train", Inspection()), error)
    return found


def _try_splits(recipe: DataSource, found: dict[str, Inspection]) -> None:
    """As training does. It stops at a split of which too much turns out unreadable."""
    limit = recipe.config.data.max_unreadable
    for name, split in load_splits(recipe, split_names(recipe.config.data)).items():
        inspection = found.get(name) or found.get("train")  # of which it is held out
        lost = {} if inspection is None else inspection.unreadable
        indices = set(split.indices.tolist()) if lost else set()
        problems = [problem for index, problem in lost.items() if index in indices]
        if inspection and (error := too_many_unreadable(problems, len(split.indices), limit, name)):
            _refuse(inspection, error)


def _refuse(inspection: Inspection, error: InputError) -> None:
    inspection.problems.add(Problem("", "refused", str(error), refuses=True))
