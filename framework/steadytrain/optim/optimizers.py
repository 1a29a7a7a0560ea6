"""AdamW and Muon, and their state by parameter name."""

from abc import abstractmethod
from typing import Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator
from torch import Tensor, nn
from torch.optim import Optimizer

from steadytrain._util.tensors import sharded_like
from steadytrain.config.changes import flatten
from steadytrain.config.section import Component
from steadytrain.distributed.ranks import ALONE, Ranks
from steadytrain.errors import InputError
from steadytrain.fields import Names, Share
from steadytrain.optim.muon import Muon
from steadytrain.optim.selection import apply_lr_factors
from steadytrain.optim.shared_state import SharedState
from steadytrain.stability.selection import blocks_and_output


class OptimizerConfig(Component):
    lr: NonNegativeFloat | Literal["auto"] = 1e-3
    """The peak learning rate. `auto` leaves it to a recipe that chooses it from the data."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled, and not applied to biases and norms."""
    lr_factors: dict[str, NonNegativeFloat] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Multipliers of `lr`, by the name or glob of a module or parameter. The last match wins."""
    freeze: Names = []  # noqa: RUF012
    """Names or globs of the modules and parameters not to train."""
    freeze_steps: PositiveInt | None = None
    """Freeze them only for this many steps at the start. Null: for the whole run."""

    @field_validator("lr_factors", mode="before")
    @classmethod
    def _join_dotted_names(cls, factors: Any) -> Any:
        """`optim.lr_factors.blocks.0=0.1` arrives nested."""
        return dict(flatten(factors)) if isinstance(factors, dict) else factors

    @model_validator(mode="after")
    def _freezes_something(self) -> Self:
        if self.freeze_steps and not self.freeze:
            raise ValueError("optim.freeze_steps needs the modules to freeze in optim.freeze")
        return self

    @property
    def chosen_lr(self) -> float:
        if self.lr == "auto":
            raise InputError("This recipe and model choose no learning rate. Set optim.lr to one.")
        return self.lr

    @abstractmethod
    def build(self, model: nn.Module) -> list[Optimizer]:
        """Give each group its peak learning rate, which the schedule then scales."""


class AdamWConfig(OptimizerConfig):
    target: str | None = Field("steadytrain.optim.AdamWConfig", alias="_target_")
    betas: list[Share] = Field([0.9, 0.98], min_length=2, max_length=2)
    """AdamW's decay rates for its two moment estimates."""
    eps: float = Field(1e-8, ge=1e-20)
    """AdamW's epsilon."""

    def build(self, model: nn.Module) -> list[Optimizer]:
        return [self._adamw([p for p in model.parameters() if p.requires_grad])]

    def _adamw(self, parameters: list[nn.Parameter]) -> Optimizer:
        groups: list[dict[str, Any]] = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        first, second = self.betas
        return torch.optim.AdamW(groups, self.chosen_lr, (first, second), self.eps, fused=True)


class MuonConfig(AdamWConfig):
    """Muon for the linear layers inside blocks, and AdamW for every other parameter."""

    target: str | None = Field("steadytrain.optim.MuonConfig", alias="_target_")
    momentum: Share = 0.95
    """Muon's momentum."""

    def build(self, model: nn.Module) -> list[Optimizer]:
        blocks = [block for name, block in blocks_and_output(model).items() if name]
        hidden = {m.weight for block in blocks for m in block.modules() if isinstance(m, nn.Linear)}
        trained = [p for p in model.parameters() if p.requires_grad]
        matrices = [p for p in trained if p in hidden]
        if not matrices:
            raise InputError(
                "optim=muon found no linear layer in a list of blocks. Use optim=adamw."
            )
        return [
            Muon(matrices, self.chosen_lr, self.momentum, self.weight_decay),
            self._adamw([p for p in trained if p not in hidden]),
        ]


class Optimizers:
    """The optimizers of one model, driven as one."""

    def __init__(self, config: OptimizerConfig, model: nn.Module, ranks: Ranks = ALONE) -> None:
        _ = config.chosen_lr  # a subclass may read `lr` itself
        self._all = config.build(model)
        for optimizer in self._all:
            if isinstance(optimizer, Muon):
                optimizer.ranks = ranks
        apply_lr_factors(self._all, model, config.lr_factors)
        self._names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self.peak_lrs = [group["lr"] for group in self.param_groups]
        self.shared_state = SharedState(self._all)

    def scale_learning_rates(self, factor: float) -> None:
        for group, peak in zip(self.param_groups, self.peak_lrs, strict=True):
            group["lr"] = peak * factor

    def step(self) -> None:
        for optimizer in self._all:
            optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        # Not torch's get_optimizer_state_dict and set_optimizer_state_dict: on an optimizer without
        # state, both take a step on zero gradients, which shifts Adam's bias correction. They also
        # fail on state that belongs to no parameter, and load `param_groups` over the config's.
        states = (item for each in self._all for item in each.state.items())
        return {self._names[p]: state for p, state in states if isinstance(p, Tensor)}

    def load_state_dict(self, by_name: dict[str, Any]) -> None:
        for optimizer in self._all:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            state: dict[int | str, Any] = {
                index: {key: sharded_like(value, p) for key, value in stored.items()}
                for index, p in enumerate(parameters)
                if (stored := by_name.get(self._names[p]))
            }
            now = optimizer.state_dict()
            state |= {key: value for key, value in now["state"].items() if isinstance(key, str)}
            optimizer.load_state_dict(now | {"state": state})

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Not cached, because loading a state replaces them."""
        return [group for optimizer in self._all for group in optimizer.param_groups]
