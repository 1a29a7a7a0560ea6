"""Leave a model's frozen base out of what is stored, and refuse to load onto another base."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.errors import InputError
from steadytrain.storage import FrozenBase

# On the model, so that the copies which the trainer makes of it have the names too.
_ATTRIBUTE = "_steadytrain_left_out"


def leave_out_frozen(model: nn.Module) -> None:
    """For a model as its recipe built it. Buffers, which training may change, are always stored."""
    named = model.named_parameters(remove_duplicate=False)
    vars(model)[_ATTRIBUTE] = {name for name, parameter in named if not parameter.requires_grad}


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


def _checksums_of_base(model: nn.Module) -> dict[str, int]:
    names, named = left_out(model), model.named_parameters(remove_duplicate=False)
    return {
        name: zlib.crc32(parameter.cpu().reshape(-1).view(torch.uint8).numpy().data)
        for name, parameter in named
        if name in names and not parameter.requires_grad
    }
