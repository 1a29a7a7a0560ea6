"""A checkpoint's tensors that its model has no place for."""

import logging
from collections.abc import Iterable

from torch import nn

from steadytrain.errors import InputError, abridge

log = logging.getLogger(__name__)


def check_unused(names: Iterable[str], model: nn.Module, source: str, key: str) -> None:
    """Refuses those that would change what the model computes, and names the others.

    transformers' checkpoints often hold a head that another task needs. diffusers' hold no more
    than their model. `key` is the config key that gave `source`.
    """
    if not (unused := sorted(names)):
        return
    inner = getattr(model, "base_model", None)
    # Scales and adapters lie in a layer that is used, and further blocks in a list that is.
    owners = {
        name: module
        for whole in (model, inner or model)
        for name, module in whole.named_modules(remove_duplicate=False)
    }

    def matters(name: str) -> bool:
        parts = name.split(".")
        above = (".".join(parts[:end]) for end in range(len(parts) - 1, 0, -1))
        nearest = next((owners[path] for path in above if path in owners), None)
        is_layer = isinstance(nearest, nn.ModuleList) or hasattr(nearest, "weight")
        return is_layer or "lora_" in name or "fp8" in name

    if refused := [name for name in unused if inner is None or matters(name)]:
        is_scaled = any("scale" in name or "quant" in name for name in refused)
        cause = " They are the scales of quantised weights, which cannot be read." * is_scaled
        raise InputError(
            f"{source} has {len(refused):,} tensors that its model does not use: "
            f"{abridge(refused, 3)}.{cause} Without them it would give wrong results. Set {key} to "
            "the plain weights, in bf16, fp16 or fp32."
        )
    log.warning("%s has %d tensors that are not used: %s", source, len(unused), abridge(unused, 3))
