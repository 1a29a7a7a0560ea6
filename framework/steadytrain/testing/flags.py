"""The precision and the stability flags reach the model's layers."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from steadytrain._util.tensors import tensors_in
from steadytrain.nn import Modulation, ResidualAdd, TimestepEmbedding
from steadytrain.recipe import Recipe
from steadytrain.stability.applying import RunGuards
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import inference
from steadytrain.store.model_state import HELPERS
from steadytrain.testing.subject import CPU, Breach, Subject, first_difference

_OUTPUT_FOLLOWS_FLAG = (ResidualAdd, Modulation, TimestepEmbedding)
_MATMULS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def check_flags(subject: Subject) -> None:
    on, off = (subject.variant(f"stability={preset}") for preset in ("default", "none"))
    model, plain = subject.model(on), subject.model(off)
    if first_difference(model.state_dict(), plain.state_dict()):
        raise Breach("the flags change the model's parameters. Read them only in `forward`.")
    _check_stream(model, _checked_dtypes(subject, on, model))
    expected = _checked_dtypes(subject, off, plain)
    for flag, value in off.config.stability:  # as the doctor flips them
        setattr(on.config.stability, flag, value)
    RunGuards(model, on.config.stability)
    for name, dtype in _checked_dtypes(subject, on, model).items():
        if dtype != expected.get(name):
            raise Breach(f"'{name}' misses a change of the flags. Read them in `forward`.")


def _checked_dtypes(
    subject: Subject, recipe: Recipe[Any], model: nn.Module
) -> dict[str, torch.dtype]:
    """Of each module's output, in bf16."""
    flags, batch = recipe.config.stability, subject.batch()
    dtypes: dict[str, torch.dtype] = {}
    with ExitStack() as hooks, inference(CPU, "bf16"):
        for name, module in model.named_modules():
            held = getattr(module, "stability", None)
            if name.startswith(HELPERS):  # a teacher may come from another run
                continue
            if isinstance(held, Stability) and held is not flags:
                raise Breach(
                    f"'{name}' has flags of its own, which no override or cure reaches. Hand it "
                    "`self.config.stability` itself."
                )
            hooks.enter_context(module.register_forward_hook(partial(_note, dtypes, name)))
        recipe.losses(model, batch)
    _check_layers(model, dtypes, flags)
    return dtypes


def _note(dtypes: dict[str, torch.dtype], name: str, _: Any, inputs: Any, output: Any) -> None:
    for tensor in tensors_in(output)[:1]:
        dtypes[name] = tensor.dtype


def _check_layers(model: nn.Module, dtypes: dict[str, torch.dtype], flags: Stability) -> None:
    matmuls = [dtypes[name] for name in _named(model, _MATMULS) if name in dtypes]
    # Under fp32_residual, a layer that ends a branch hands on its half-precision result in fp32.
    if matmuls and not flags.fp32_residual and torch.bfloat16 not in matmuls:
        raise Breach(
            "in bf16, every layer runs in fp32. Leave autocast to the trainer, and list the "
            "layers that need fp32 in stability.fp32_modules."
        )
    for kind in _OUTPUT_FOLLOWS_FLAG:
        flag = kind.stability_flag
        names, is_on = _named(model, kind), getattr(flags, flag)
        if names and dtypes.keys().isdisjoint(names):
            raise Breach(
                f"'{names[0]}' is never called, so stability.{flag} does nothing. Call it."
            )
        wanted = torch.float32 if is_on else torch.bfloat16
        if wrong := next((name for name in names if dtypes.get(name, wanted) != wanted), None):
            raise Breach(
                f"with stability.{flag}={str(is_on).lower()} in bf16, '{wrong}' gives "
                f"{dtypes[wrong]}, and not {wanted}. Remove the cast or autocast around it."
            )


def _check_stream(model: nn.Module, dtypes: dict[str, torch.dtype]) -> None:
    for name, block in model.named_modules():
        adds = any(isinstance(child, ResidualAdd) for child in block.children())
        if name and adds and dtypes.get(name) == torch.bfloat16:
            raise Breach(
                f"with stability.fp32_residual=true, the stream leaves '{name}' in bf16. Return "
                "what its ResidualAdd gives, with no cast or linear layer after it."
            )


def _named(model: nn.Module, kinds: type | tuple[type, ...]) -> list[str]:
    own = (named for named in model.named_modules() if not named[0].startswith(HELPERS))
    return [name for name, module in own if isinstance(module, kinds)]
