"""What each flag reached in a model, in words."""

import re
from collections.abc import Sequence

from steadytrain.errors import abridge

_KINDS = {
    "fp32_residual": "residual block",
    "fp32_modulation": "conditioning layer",
    "fp32_norm": "norm",
    "fp32_modules": "module",
    "grad_clamp": "module",
    "inf_check": "module",
}
_EVERYWHERE = {
    "zero_infinity": "any CTC loss of the model's outputs",
    "attention_backend": "any scaled_dot_product_attention inside the model",
    "disable_compile": "any compiled code inside the model",
}


def describe_reach(flag: str, names: Sequence[str], undecided: int = 0) -> str:
    """`undecided` counts the named layers for which it depends on each call's input."""
    if flag in _EVERYWHERE:
        return f"stability.{flag} reaches {_EVERYWHERE[flag]}"
    kind = _KINDS[flag]
    if not names:
        return f"stability.{flag} reaches nothing: no {kind} was found in the model"
    globs = (re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "the model" for name in names)
    where = abridge(dict.fromkeys(globs), 3)
    line = f"stability.{flag} reaches {len(names):,} {kind}{'s' * (len(names) > 1)} ({where})"
    return line + f", {undecided} of them only if given one vector per sample" * bool(undecided)
