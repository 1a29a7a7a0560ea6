"""The config of the optimizers: AdamW, Muon, and the base class for others."""

from abc import abstractmethod
from typing import Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator
from torch import nn
from torch.optim import Optimizer

from steadytrain.config.changes import flatten
from steadytrain.config.section import Component
from steadytrain.errors import InputError
from steadytrain.fields import Names, Share
from steadytrain.optim.muon import Muon
from steadytrain.stability.layout import BLOCKS_ADVICE, find_matrices


class OptimizerConfig(Component):
    lr: NonNegativeFloat | Literal["auto"] = 1e-3
    """The peak learning rate. `auto` leaves it to a recipe that chooses it from the data."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled weight decay. It is not applied to biases and norms."""
    lr_factors: dict[str, NonNegativeFloat] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Multipliers of `lr`, by the name or glob of a module or parameter. The last match wins, and 0
    keeps a part as it is."""
    freeze: Names = []  # noqa: RUF012
    """Names or globs of the modules and parameters not to train. Buffers, such as BatchNorm's
    statistics, still change."""
    freeze_steps: PositiveInt | None = None
    """Apply `freeze` only for this many steps at the start. Under DDP and FSDP, the gradients are
    still computed, and then dropped. Null: for the whole run."""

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
    """Muon for the linear layers inside blocks, or those that a `ModelLayout` states. AdamW for
    every other parameter."""

    target: str | None = Field("steadytrain.optim.MuonConfig", alias="_target_")
    momentum: Share = 0.95
    """Muon's momentum."""

    def build(self, model: nn.Module) -> list[Optimizer]:
        hidden = {layer.weight for layer in find_matrices(model)}
        trained = [p for p in model.parameters() if p.requires_grad]
        matrices = [p for p in trained if p in hidden]
        if not matrices:
            fix = f"{BLOCKS_ADVICE} Or use optim=adamw."
            raise InputError(f"optim=muon found no blocks with linear layers. {fix}")
        return [
            Muon(matrices, self.chosen_lr, self.momentum, self.weight_decay),
            self._adamw([p for p in trained if p not in hidden]),
        ]
