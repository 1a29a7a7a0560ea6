"""How data is noised and what the model predicts.

Every objective mixes `alpha * clean + sigma * noise`. Timesteps are fp32 and rise with the noise,
from 0 to 1,000.
"""

import math
from abc import ABC, abstractmethod
from typing import Literal, TypeVar

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from steadytrain.config.section import Section

TIMESTEPS = 1000

_Level = TypeVar("_Level", float, Tensor)


class DiffusionConfig(Section):
    objective: Literal["flow", "clean", "epsilon", "v"] = "flow"
    """What the model predicts. On the straight path of flow matching, `flow` is noise minus data,
    and `clean` is the data itself. `epsilon` and `v` are the noise and the velocity of DDPM with
    1,000 steps."""
    betas: Literal["linear", "cosine"] = "linear"
    """The noise schedule of DDPM."""
    timesteps: Literal["uniform", "logit_normal"] = "uniform"
    """How flow matching draws timesteps. `logit_normal` favours the middle of the path."""
    shift: PositiveFloat = 1.0
    """Multiplies the ratio of noise to data at each timestep that flow matching draws. Under 1,
    more of training goes to fine detail."""
    sigma_floor: float = Field(0.05, gt=0, le=1)
    """For `clean`, the squared error is divided by the square of the noise level, or of this if
    the level is lower. A higher floor makes the gradient less noisy."""

    def build(self) -> "Objective":
        if self.objective == "flow":
            return FlowMatching(self)
        if self.objective == "clean":
            return CleanPrediction(self)
        return EpsilonDdpm(self.betas) if self.objective == "epsilon" else VelocityDdpm(self.betas)


class Objective(ABC):
    @abstractmethod
    def draw_timestep(self, rng: np.random.Generator) -> float: ...

    @abstractmethod
    def sampling_timesteps(self, steps: int, shift: float = 1.0) -> Tensor:
        """Falling, from pure noise. From the last of them a sampler steps to no noise."""

    @abstractmethod
    def _levels(self, timesteps: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _target_mix(self, alpha: Tensor, sigma: Tensor) -> tuple[Tensor | int, Tensor | int]:
        """The shares of the clean data and of the noise in the model's target."""

    def levels(self, timesteps: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """Alpha and sigma, shaped to multiply `like`."""
        return self._levels(timesteps.reshape(-1, *[1] * (like.ndim - 1)))

    def noised_and_target(
        self, clean: Tensor, noise: Tensor, timesteps: Tensor
    ) -> tuple[Tensor, Tensor]:
        alpha, sigma = self.levels(timesteps, clean)
        of_clean, of_noise = self._target_mix(alpha, sigma)
        return alpha * clean + sigma * noise, of_clean * clean + of_noise * noise

    def errors(self, prediction: Tensor, target: Tensor, timesteps: Tensor) -> Tensor:
        """The error of each value, in fp32. Its square is the loss."""
        return prediction.float() - target

    def clean_from(self, noised: Tensor, prediction: Tensor, timesteps: Tensor) -> Tensor:
        """The clean data that a prediction implies."""
        alpha, sigma = self.levels(timesteps, noised)
        of_clean, of_noise = self._target_mix(alpha, sigma)
        return (of_noise * noised - sigma * prediction) / (of_noise * alpha - of_clean * sigma)


class FlowMatching(Objective):
    """A straight path from data to noise; the target is its direction."""

    def __init__(self, config: DiffusionConfig) -> None:
        self._config = config

    def draw_timestep(self, rng: np.random.Generator) -> float:
        is_uniform = self._config.timesteps == "uniform"
        sigma = rng.random() if is_uniform else 1 / (1 + math.exp(rng.normal()))
        return _shifted(TIMESTEPS * sigma, self._config.shift)

    def sampling_timesteps(self, steps: int, shift: float = 1.0) -> Tensor:
        return _falling(steps, shift)

    def _levels(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        return 1 - timesteps / TIMESTEPS, timesteps / TIMESTEPS

    def _target_mix(self, alpha: Tensor, sigma: Tensor) -> tuple[int, int]:
        return -1, 1


class CleanPrediction(FlowMatching):
    """JiT (Li and He, 2025): predict the data, and score the velocity that it implies.

    Data has far fewer degrees of freedom than its noise, so a narrow model can output it.
    """

    def _target_mix(self, alpha: Tensor, sigma: Tensor) -> tuple[int, int]:
        return 1, 0

    def clean_from(self, noised: Tensor, prediction: Tensor, timesteps: Tensor) -> Tensor:
        return prediction

    def errors(self, prediction: Tensor, target: Tensor, timesteps: Tensor) -> Tensor:
        sigma = self.levels(timesteps, target)[1].clamp(min=self._config.sigma_floor)
        return (prediction.float() - target) / sigma


class _Ddpm(Objective):
    def __init__(self, betas: str) -> None:
        if betas == "linear":
            kept = 1 - np.linspace(1e-4, 0.02, TIMESTEPS)
        else:
            curve = np.cos((np.linspace(0, 1, TIMESTEPS + 1) + 0.008) / 1.008 * math.pi / 2) ** 2
            kept = (curve[1:] / curve[:-1]).clip(min=0.001)
        signal = np.cumprod(kept)
        self._table = torch.from_numpy(np.sqrt([signal, 1 - signal])).float()

    def draw_timestep(self, rng: np.random.Generator) -> float:
        return float(rng.integers(TIMESTEPS))

    def sampling_timesteps(self, steps: int, shift: float = 1.0) -> Tensor:
        return (_falling(steps, shift).round().clamp(min=1) - 1).unique_consecutive()

    def _levels(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        self._table = self._table.to(timesteps.device)
        alpha, sigma = self._table[:, timesteps.long()]
        return alpha, sigma


class EpsilonDdpm(_Ddpm):
    def _target_mix(self, alpha: Tensor, sigma: Tensor) -> tuple[int, int]:
        return 0, 1


class VelocityDdpm(_Ddpm):
    def _target_mix(self, alpha: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        return -sigma, alpha


def _falling(steps: int, shift: float) -> Tensor:
    return _shifted(torch.linspace(TIMESTEPS, 0, steps + 1)[:-1], shift).clamp(max=TIMESTEPS)


def _shifted(timestep: _Level, shift: float) -> _Level:
    """The shift of Stable Diffusion 3 (Esser and others, 2024)."""
    return shift * timestep / (1 + (shift - 1) * timestep / TIMESTEPS)
