"""Start a new run from other weights, and say what became of each tensor."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.batching.splits import inherit_split
from steadytrain.config.changes import changes
from steadytrain.config.trust import refuse_bundled_code
from steadytrain.errors import InputError, abridge
from steadytrain.recipe import Recipe, load_recipe
from steadytrain.recipe_extras import Pretrained
from steadytrain.stability.precision import widen, widen_as_stored
from steadytrain.store.model_state import (
    HELPERS,
    has_helpers,
    left_out,
    refuse_other_base,
    stored_state,
)
from steadytrain.store.run_folder import opened_folder, weights_file
from steadytrain.store.weights import Weights, stored_helpers

log = logging.getLogger(__name__)

_LEAST_SHARE = 0.5
_NAMES_SHOWN = 20
_BIAS_BELOW_RELATIVE = 0.05  # small, or it takes hundreds of steps to overcome


def inherit(recipe: Recipe[Any]) -> None:
    """For a new run, before it reads its data."""
    if run := recipe.config.run.init_from:
        header = _header(run)
        recipe.inherit_from_run(header.config, header.assets)
        inherit_split(recipe, header.config, header.assets)


def _header(run: Path) -> Weights:
    return Weights.load_header(weights_file(run))


def warm_start(recipe: Recipe[Any], model: nn.Module) -> list[dict[str, Any]]:
    """For each source: its name, and the tensors `loaded`, `partly` loaded, `new` and `unused`."""
    listings = []
    if pretrained := recipe.pretrained():
        listings.append(_load(pretrained, model, recipe, ""))
    if run := recipe.config.run.init_from:
        earlier, differences = _earlier_run(run, recipe)
        listings.append(_load(earlier, model, recipe, differences))
    return listings


def _earlier_run(run: Path, recipe: Recipe[Any]) -> tuple[Pretrained, str]:
    weights, config = Weights.load(weights_file(run)), recipe.config
    differences = changes(weights.config, config, config.fixed_by_weights)
    base = recipe.frozen_base()
    if weights.base and base and weights.base.name != base.name:
        if weights.base.fingerprint != base.fingerprint:
            log.warning("%s was trained on %s, and not on %s.", run, weights.base.name, base.name)
    elif base:
        refuse_other_base(weights.base, base)
    weights.config["hooks"] = {}
    opt_in = {"run": {"trust_code": config.run.trust_code}}
    refuse_bundled_code(weights.config, weights.config | opt_in, opened_folder(run))
    labels = load_recipe(weights.config, weights.assets).row_labels()
    tensors = {**weights.tensors, **stored_helpers(weights_file(run))}
    return Pretrained(str(run), tensors, labels), differences


@torch.no_grad()
def _load(
    given: Pretrained, model: nn.Module, recipe: Recipe[Any], differences: str
) -> dict[str, Any]:
    labels = recipe.row_labels()
    offered = {_plain(name): tensor for name, tensor in given.tensors.items()}
    trained = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    widen_as_stored(model, {n: offered[_plain(n)] for n in trained if _plain(n) in offered})
    if not offered.keys().isdisjoint(map(_plain, left_out(model))):
        raise InputError(
            f"{given.source} holds weights of this model's frozen base, which checkpoints leave "
            "out. Export it, and use the export as the base."
        )
    # Helpers that the source lacks are no sign of a misfit.
    own = stored_state(model)
    if has_helpers(model):
        own = {n: t for n, t in own.items() if n in offered or not n.startswith(HELPERS)}
    loaded, partly, new = [], {}, {}
    for name, tensor in own.items():
        source = offered.pop(_plain(name), None)
        if source is None:
            new[name] = "absent"
        elif not widen(source).isfinite().all():
            raise InputError(f"{given.source} has NaN or infinity in {name}. Use other weights.")
        elif name in labels and name in given.row_labels and source.shape[1:] == tensor.shape[1:]:
            rows = _copy_rows(tensor, labels[name], source, given.row_labels[name], recipe)
            if rows == len(tensor):
                loaded.append(name)
            else:
                partly[name] = f"{rows} of {len(tensor)} rows"
        elif source.shape == tensor.shape:
            tensor.copy_(source)
            loaded.append(name)
        else:
            new[name] = f"{list(source.shape)} does not fit {list(tensor.shape)}"

    if any(".lora_" in name for name in (*offered, *new) if name in given.tensors):
        raise InputError(
            f"The LoRA adapters of {given.source} do not fit, and would be lost: {differences}. "
            "Make them agree."
        )
    sizes = {name: tensor.numel() for name, tensor in own.items() if name not in labels}
    if sum(sizes.get(name, 0) for name in loaded) < _LEAST_SHARE * sum(sizes.values()):
        why = differences or _explained(new, 3)
        raise InputError(f"Under half of this model is in {given.source}: {why}. Make them agree.")
    log.info("Loaded %d of %d tensors from %s", len(loaded), len(own), given.source)
    lines = {"Partly loaded": _explained(partly), "Skipped, and new": _explained(new)}
    for title, names in (lines | {"Not used": abridge(offered, _NAMES_SHOWN)}).items():
        if names:
            log.info("%s: %s", title, names)
    if differences:
        log.warning("Those weights were trained under another config: %s", differences)
    listing = {"loaded": loaded, "partly": partly, "new": new, "unused": list(offered)}
    return {"source": given.source, **listing}


def _copy_rows(
    tensor: Tensor, labels: Sequence[str], source: Tensor, known: Sequence[str], recipe: Recipe[Any]
) -> int:
    row_of = {label: row for row, label in enumerate(known)}
    shared = [row for row, label in enumerate(labels) if label in row_of]
    tensor[shared] = source[[row_of[labels[row]] for row in shared]].to(tensor)
    if row_of.keys() <= set(labels):
        for row, label in enumerate(labels):
            if label not in row_of:
                tensor[row] = _added_row(recipe.similar_labels(label), source, row_of).to(tensor)
    return len(shared)


def _added_row(relatives: Sequence[str], source: Tensor, row_of: Mapping[str, int]) -> Tensor:
    """In an output layer it cannot have the highest logit, so predictions stay as they were.

    That holds for the mean of the rows, and for a similar label's row with a lower bias.
    """
    for relative in relatives:
        if relative in row_of:
            return source[row_of[relative]] - _BIAS_BELOW_RELATIVE * (source.ndim == 1)
    return widen(source).mean(0)


def _explained(reasons: Mapping[str, str], limit: int = _NAMES_SHOWN) -> str:
    return abridge((f"{name} ({reason})" for name, reason in reasons.items()), limit)


def _plain(name: str) -> str:
    return name.replace(".base_layer.", ".")  # where peft keeps a layer that it has wrapped
