"""A bad step, with all that a replay needs in a new process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.batching.dataset import Batch
from steadytrain.batching.loading import Filler
from steadytrain.doctor.case import Case
from steadytrain.guard.gradients import kept_sum, total_weight
from steadytrain.recipe import Recipe
from steadytrain.seeding import dropout_seed
from steadytrain.storage import Weights, load_state, save_state
from steadytrain.training.recipe_guards import guarded_losses


@dataclass
class BadStep:
    step: int
    micro_batches: list[Batch]
    loss_scale: float
    seeds: list[int]

    @classmethod
    def of(
        cls, seed: int, step: int, micro_batches: list[Batch], loss_scale: float, rank: int = 0
    ) -> "BadStep":
        real = {n: batch for n, batch in enumerate(micro_batches) if not isinstance(batch, Filler)}
        seeds = [dropout_seed(seed, step, number, rank) for number in real]
        return cls(step, list(real.values()), loss_scale, seeds)

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device) -> "BadStep":
        micro_batches = [Batch(**fields).to(device) for fields in state["micro_batches"]]
        return cls(state["step"], micro_batches, state["loss_scale"], state["seeds"])

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"micro_batches": [vars(batch) for batch in self.micro_batches]}

    def case(self, recipe: Recipe[Any], model: nn.Module) -> Case:
        weight = total_weight(self.micro_batches) or 1.0

        def loss(model: nn.Module, batch: Batch) -> Tensor:
            return kept_sum(guarded_losses(recipe, model, batch)) / weight

        config = recipe.config
        return Case(
            model,
            loss,
            self.micro_batches,
            config.trainer.precision,
            self.loss_scale,
            self.seeds,
            loss_is_mean=False,
            stability=config.stability,
        )

    def size_in_bytes(self, model: nn.Module) -> int:
        inputs = [tensor for batch in self.micro_batches for tensor in batch.tensors.values()]
        return sum(tensor.nbytes for tensor in (*model.state_dict().values(), *inputs))

    def save(self, folder: Path, recipe: Recipe[Any], model: nn.Module) -> None:
        Weights(model.state_dict(), recipe.config.to_values(), recipe.assets).save(folder)
        state = self.state_dict() | {
            "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
            "in_eval_mode": [name for name, module in model.named_modules() if not module.training],
        }
        save_state(state, folder / "step")

    @classmethod
    def load(cls, folder: Path, model: nn.Module, device: torch.device) -> "BadStep":
        """Also puts `model`, which has the incident's weights, in the modes that it had."""
        state = load_state(folder / "step")
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in state["frozen"])
        for name, module in model.named_modules():
            module.training = name not in state["in_eval_mode"]
        return cls.from_state(state, device)
