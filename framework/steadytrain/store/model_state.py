"""Which of a model's tensors are stored: not its frozen base, nor its frozen helpers."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.errors import InputError
from steadytrain.recipe import Recipe
from steadytrain.recipe_extras import FrozenBase

HELPERS = "helpers."
"""The start of the names of a recipe's helpers, inside its model."""

# On the model, so that the copies which the trainer makes of it have the names too.
_ATTRIBUTE = "_steadytrain_left_out"


def built_model(recipe: Recipe[Any]) -> nn.Module:
    """The model without its helpers. Buffers, which training may change, are always stored."""
    model = recipe.build_model()
    vars(model)[_ATTRIBUTE] = _frozen_names(model) if recipe.frozen_base() else set()
    return model


class Helpers(nn.ModuleDict):
    """A child of the model, so that the flags, optimizers, DDP and the doctor all reach them."""


def add_helpers(recipe: Recipe[Any], model: nn.Module) -> None:
    """Their frozen parameters are not stored, since `build_helpers` makes them again."""
    if not (modules := recipe.build_helpers()):
        return
    if not isinstance(modules, Mapping):
        raise InputError('`build_helpers` must return modules by name, as in {"teacher": module}.')
    if isinstance(model, nn.Sequential | nn.ModuleList) or hasattr(model, "helpers"):
        raise InputError(
            f"The helpers cannot become `model.helpers` of this {type(model).__name__}. Let "
            "`build_model` return an nn.Module of your own that holds it."
        )
    model.helpers = helpers = Helpers(modules)
    for helper in helpers.values():
        if not any(parameter.requires_grad for parameter in helper.parameters()):
            helper.eval()  # a teacher has no dropout, and its statistics stay
    vars(model).setdefault(_ATTRIBUTE, set()).update(_frozen_names(helpers, HELPERS))


class FrozenHelpers:
    """A checkpoint's record of the helpers' frozen weights, which it does not hold."""

    def __init__(self, model: nn.Module, may_change: bool) -> None:
        checksums = _checksums_of_base(model, HELPERS)
        self._checksum, self._may_change = zlib.crc32(str(checksums).encode()), may_change

    def state_dict(self) -> dict[str, Any]:
        return {"checksum": self._checksum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["checksum"] != self._checksum and not self._may_change:
            raise InputError(
                "The frozen weights from `build_helpers`, such as a teacher's, are not those that "
                "this run was trained with. Restore them, or add run.accept_data_change=true."
            )


def has_helpers(model: nn.Module) -> bool:
    return isinstance(model._modules.get("helpers"), Helpers)


@contextmanager
def keeping_changes(model: nn.Module) -> Iterator[None]:
    """Around hooks: whatever they thaw or edit of the base is stored from then on."""
    before = _checksums_of_base(model)
    yield
    after = _checksums_of_base(model)
    left_out(model).difference_update(name for name in before if before[name] != after.get(name))


def left_out(model: nn.Module) -> set[str]:
    return vars(model).get(_ATTRIBUTE, set())


def stored_state(model: nn.Module) -> dict[str, Tensor]:
    names = left_out(model)
    return {name: tensor for name, tensor in model.state_dict().items() if name not in names}


def load_stored_state(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Raises RuntimeError, as `load_state_dict` does, unless all but the base is there."""
    (names := left_out(model)).difference_update(tensors)
    found: Any = model.load_state_dict(tensors, strict=not names)
    if misfits := [*found.unexpected_keys, *(set(found.missing_keys) - names)]:
        raise RuntimeError(f"only one of them has {min(misfits)}.")


def refuse_other_base(stored: FrozenBase | None, now: FrozenBase | None) -> None:
    """The fingerprint decides, so a base may move."""
    if stored is None or (now and now.fingerprint == stored.fingerprint):
        return
    if now is None:
        fault = "the recipe now has no frozen base"
    elif now.name == stored.name:
        fault = f"it has changed since (fingerprint {stored.fingerprint}, now {now.fingerprint})"
    else:
        fault = f"{now.name} has other weights"
    raise InputError(
        f"These weights were trained on the base model {stored.name}, and {fault}. Restore the "
        "original base or give its new place, or start a new run."
    )


def _checksums_of_base(model: nn.Module, prefix: str = "") -> dict[str, int]:
    names, named = left_out(model), model.named_parameters(remove_duplicate=False)
    return {
        name: zlib.crc32(parameter.cpu().reshape(-1).view(torch.uint8).numpy().data)
        for name, parameter in named
        if name in names and name.startswith(prefix) and not parameter.requires_grad
    }


def _frozen_names(module: nn.Module, prefix: str = "") -> set[str]:
    named = module.named_parameters(remove_duplicate=False)
    return {prefix + name for name, parameter in named if not parameter.requires_grad}
