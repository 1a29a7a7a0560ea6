"""The parameters that train, and the measurement of the gradients that a pass has left."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from steadytrain._util.tensors import local_shard, unsharded
from steadytrain.distributed.wrapped_model import WrappedModel
from steadytrain.doctor.probes.updates import held_by
from steadytrain.errors import InputError, abridge
from steadytrain.guard.blow_ups import Rates, is_measured
from steadytrain.guard.step import LossTally, Step
from steadytrain.stability.precision import is_narrow

log = logging.getLogger(__name__)

_LARGEST_SAFE_WEIGHT = 1e30
_MATRICES_WATCHED = 16


@dataclass(frozen=True)
class Gradients:
    """What a pass found. Except for `tensors`, it is the same on every rank."""

    tensors: list[Tensor]
    """This rank's share of the parameters' gradients, still scaled. The next pass replaces them."""
    samples: LossTally
    unscale: float = 1.0
    """The factor that makes them the gradients of the mean loss over the samples kept."""
    norm: float = 0.0
    clamped: tuple[tuple[str, int, int], ...] = ()
    """For each module and rank: the values clamped, and the infinite ones among them."""
    buffers_spoiled: bool = False
    weight_norms: tuple[float, ...] = ()
    """Of some matrices, every few steps."""

    @property
    def loss(self) -> float | None:
        return math.nan if self.samples.non_finite else self.samples.means().get("loss")

    @property
    def clamped_infinities(self) -> int:
        return sum(infinite for _, _, infinite in self.clamped)

    @property
    def forward_is_finite(self) -> bool:
        return not (self.samples.non_finite or self.buffers_spoiled)

    @property
    def is_finite(self) -> bool:
        return self.forward_is_finite and math.isfinite(self.norm)

    def clamped_by_module(self) -> dict[str, tuple[int, int]]:
        totals: dict[str, tuple[int, int]] = {}
        for name, values, infinite in self.clamped:
            before = totals.get(name, (0, 0))
            totals[name] = before[0] + values, before[1] + infinite
        return totals

    def clip(self, limit: float) -> bool:
        """They stay scaled. This rounds as `clip_grad_norm_` does. Returns whether it clipped."""
        if limit == math.inf or not self.tensors:
            return False
        if (factor := limit / (torch.tensor(self.norm) + 1e-6)) < 1:
            self._multiply(factor)
        return self.norm > limit

    def unscale_and_clip(self, limit: float) -> bool:
        """In one multiplication. Returns whether they were clipped."""
        factor, clips = self.unscale, False
        if self.norm > limit:
            factor, clips = factor * limit / self.norm, True
        if factor != 1 and self.tensors:
            self._multiply(torch.tensor(factor))
        return clips

    def _multiply(self, factor: Tensor) -> None:
        for tensors in _by_device(self.tensors):
            torch._foreach_mul_(tensors, factor)


class Optimizer(Protocol):
    """What the guard uses of one."""

    @property
    def param_groups(self) -> list[dict[str, Any]]: ...

    def step(self) -> Any: ...


class TrainedParameters:
    """Also those outside the model, such as a loss's temperature, and groups added later."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], whole_model: bool = False
    ) -> None:
        """`whole_model` adds those that no optimizer holds, for a loop that clips them too."""
        self._model, self._optimizers, self._whole_model = model, optimizers, whole_model
        self._all: list[Tensor] = []
        self._frozen: Collection[Tensor] = ()
        self._listed: int | None = None
        self._dtypes_checked = {torch.float32}
        self._follow_optimizers()

    def zero_grad(self) -> None:
        self._follow_optimizers()
        for parameter in self._all:
            parameter.grad = None

    def set_frozen(self, parameters: Collection[Tensor]) -> None:
        """Their gradients are dropped after each backward pass, before any norm or update."""
        self._frozen = parameters

    def have_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._all)

    def local_gradients(self) -> list[Tensor]:
        """Dense tensors that share the gradients' memory."""
        self._follow_optimizers()
        for parameter in self._frozen:
            parameter.grad = None
        found = []
        for parameter in self._all:
            if (gradient := parameter.grad) is None:
                continue
            if gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                gradient = parameter.grad.values()
            found.append(gradient if type(gradient) is Tensor else local_shard(gradient))
        self._check_dtypes({gradient.dtype for gradient in found})  # some may have been unfrozen
        return found

    def names(self) -> list[str]:
        """Of those in the model that an optimizer updates."""
        return held_by(self._optimizers, self._model)

    def narrow_optimizers(self) -> list[Optimizer]:
        """Those that update weights in half precision."""

        def is_in_half(group: dict[str, Any]) -> bool:
            return any(p.requires_grad and is_narrow(p) for p in group["params"])

        return [each for each in self._optimizers if any(map(is_in_half, each.param_groups))]

    def some_matrices(self) -> list[Tensor]:
        """From across the model, and this rank's share of each."""
        matrices = [p for p in self._all if p.requires_grad and p.ndim > 1]
        # An odd stride meets both of LoRA's matrices, of which one starts at zero.
        stride = len(matrices) // _MATRICES_WATCHED | 1
        return [local_shard(matrix.detach()) for matrix in matrices[::stride]]

    def rates(self, peak_lr: float) -> Rates:
        """A torch scheduler notes the peak in each group."""
        groups = self._groups()
        now = max(float(group.get("lr") or 0) for group in groups)
        return Rates(now, max(now, peak_lr, *(float(g.get("initial_lr") or 0) for g in groups)))

    def update_is_safe(self) -> bool:
        """Whether the next update stays in fp32's range. At usual rates this reads no tensor."""
        rate = max(
            float(group.get("lr") or 0) * max(1, group.get("weight_decay") or 0)
            for group in self._groups()
        )
        if rate <= 1:
            return True
        trained = (p for p in self._all if p.requires_grad and p.numel())
        largest = max(float(unsharded(p.detach()).abs().max()) for p in trained)
        return (largest + 1) * rate < _LARGEST_SAFE_WEIGHT

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _follow_optimizers(self) -> None:
        groups = self._groups()
        if (listed := sum(len(group["params"]) for group in groups)) == self._listed:
            return
        own: dict[Tensor, None] = dict.fromkeys(self._model.parameters())
        given = dict.fromkeys(p for group in groups for p in group["params"])
        # In the model's order, so that the rounding of the norm does not depend on the groups.
        inside = (p for p in own if self._whole_model or p in given)
        self._all = [*inside, *(p for p in given if p not in own)]
        if own.keys().isdisjoint(given):
            raise InputError(
                "The optimizer holds none of the model's parameters. Build it from "
                "model.parameters(), after anything that replaces them."
            )
        self._check_dtypes({p.dtype for p in given if p.requires_grad})
        self._listed = listed

    def _check_dtypes(self, dtypes: set[torch.dtype]) -> None:
        if dtypes <= self._dtypes_checked:
            return
        names: dict[Tensor, str] = {p: name for name, p in self._model.named_parameters()}

        def stored_in(dtype: torch.dtype) -> str:
            found = (p for p in self._all if p.requires_grad and p.dtype == dtype)
            return abridge((names.get(p, "a parameter outside the model") for p in found), 3)

        fix = "Keep trainable weights in fp32 (p.data = p.data.float()); frozen ones may stay."
        if in_fp16 := stored_in(torch.float16):
            raise InputError(
                f"These trainable weights are in fp16, where Adam's epsilon is zero and an update "
                f"from finite gradients can be NaN: {in_fp16}. {fix}"
            )
        if in_bf16 := stored_in(torch.bfloat16):
            log.warning(
                "These trainable weights are in bf16, where small updates round away: %s. %s",
                *(in_bf16, fix),
            )
        self._dtypes_checked |= dtypes


@torch.no_grad()
def measure(step: Step, model: WrappedModel, parameters: TrainedParameters) -> Gradients:
    """After a pass. It waits for the device once, and sends one message between the ranks."""
    if not step.micro_batches:
        return Gradients([], LossTally())
    matrices = parameters.some_matrices() if is_measured(step.number) else []
    weight_norms = _norms(matrices, model.device)
    if step.error:
        failed = LossTally(non_finite=["the batch"])
        return Gradients([], failed, weight_norms=tuple(weight_norms.tolist()))
    tensors = parameters.local_gradients()
    parts = model.ranks.gather(_measure_this_rank(step, model, tensors, weight_norms))
    samples = LossTally.merged(part["samples"] for part in parts)
    # Zeroed samples show only after forward, so they leave the denominator here.
    kept = (samples.weight + samples.zeroed_weight) / samples.weight if samples.weight else 1
    unscale, norms = kept / step.loss_scale, [part["norm"] for part in parts]
    is_alike = not model.is_sharded and all(map(math.isfinite, norms))
    sharing = parts if model.is_sharded else parts[:1]
    return Gradients(
        tensors,
        samples,
        unscale,
        norm=(norms[0] if is_alike else math.hypot(*norms)) * unscale,
        clamped=tuple(tuple(row) for part in parts for row in part["clamped"]),
        buffers_spoiled=any(part["spoiled"] for part in parts),
        weight_norms=tuple(map(math.hypot, *(part["weights"] for part in sharing))),
    )


def describe_fault(gradients: Gradients, step: Step, model: WrappedModel) -> str | None:
    """Say what is not finite. Ask before any replay, which clears what `inf_check` has seen."""
    if gradients.is_finite:
        return None
    if step.error:
        return f"a value that is not finite caused {step.error}"
    if culprits := gradients.samples.non_finite:
        fault = f"the loss is not finite for {abridge(culprits, 3)}"
    elif gradients.buffers_spoiled:
        fault = "a buffer, such as a running statistic, is not finite"
    else:
        fault = "the gradient's norm is not finite"
    is_here = not culprits or not all(loss.values.isfinite().all() for loss in step.losses)
    found = model.flags.first_producer(not culprits) if is_here else None
    producer = next(filter(None, model.ranks.gather(found)), None)
    return f"{fault}; inf_check: {producer}" if producer else fault


def _measure_this_rank(
    step: Step, model: WrappedModel, gradients: list[Tensor], weight_norms: Tensor
) -> dict[str, Any]:
    flags, device = model.flags, model.device
    clamped = flags.clamp_counts()
    norms = [vector_norm(_norms(each, device)) for each in (gradients, step.buffers.floating_now())]
    wanted = [*norms, weight_norms, *(loss.values for loss in step.losses), *clamped.values()]
    norm, buffer_norm, weights, *rest = _to_host(wanted, device)
    losses, counts = rest[: len(step.losses)], rest[len(step.losses) :]

    tally, place = LossTally(), f" of rank {model.ranks.rank}" * (model.ranks.size > 1)
    for number, (loss, values) in enumerate(zip(step.losses, losses, strict=True)):
        if not (share := step.factors[number]):  # a filler, or the mean over no tokens
            continue
        if loss.ids:
            tally.add_batch(loss, values)
        else:
            name = f"micro-batch {number}" if len(losses) > 1 else "the batch"
            tally.add_sample(name + place, share, share * values.item())
    zeroed_rows = flags.zeroed_samples - step.zeroed_before
    tally.zeroed += [f"a row of step {step.number}{place}"] * zeroed_rows
    rows = ([name, *map(int, pair)] for name, pair in zip(clamped, counts, strict=True))
    return {
        "samples": vars(tally),
        "norm": float(norm),
        "weights": weights.tolist(),
        "clamped": [row for row in rows if row[1]],
        # A mask may have held infinities all along, which takes a closer look to tell.
        "spoiled": not math.isfinite(buffer_norm) and bool(step.buffers.spoiled_names()),
    }


def _norms(tensors: list[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.empty(0, device=device)
    norms = (torch.stack(torch._foreach_norm(group)) for group in _by_device(tensors))
    return torch.cat([each.to(device) for each in norms])


def _to_host(tensors: list[Tensor], device: torch.device) -> list[np.ndarray]:
    """Moves them in one transfer."""
    values = torch.cat([t.to(device).reshape(-1) for t in tensors]).cpu().double().numpy()
    found, start = [], 0
    for tensor in tensors:
        found.append(values[start : (start := start + tensor.numel())].reshape(tensor.shape))
    return found


def _by_device(tensors: list[Tensor]) -> list[list[Tensor]]:
    """In their order. A foreach operation is one kernel only for tensors on one device."""
    return [list(group) for _, group in groupby(tensors, attrgetter("device"))]
