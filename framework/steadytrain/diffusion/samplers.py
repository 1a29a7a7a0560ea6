"""From noise to data. Every sampler works with every objective."""

from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from steadytrain.config.section import Section
from steadytrain.diffusion.objectives import TIMESTEPS, Objective
from steadytrain.fields import Option


class SamplingConfig(Section):
    sampler: Annotated[
        Literal["ode", "ddim", "multistep", "sde"], Option("sample", metavar="NAME")
    ] = "ode"
    """`multistep` is second-order Adams-Bashforth, with one model call a step. `ddim` makes one
    call too, and is Euler's method on a flow. `ode` is Heun's method, with two calls. `sde` makes
    one call and adds new noise at each step, so it needs more steps."""
    steps: Annotated[int, Option("sample", metavar="N")] = Field(16, ge=1, le=TIMESTEPS)
    """The number of sampler steps."""
    shift: Annotated[PositiveFloat, Option("sample", metavar="S")] = 1.0
    """Over 1, more of the steps are at high noise, where the layout and the colours form."""
    guidance: Annotated[NonNegativeFloat, Option("sample", metavar="G")] = 1.0
    """Classifier-free guidance. 1 is unguided, and any other value doubles the model calls of a
    guided step."""
    guidance_below: Annotated[float, Option("sample", metavar="T")] = Field(
        TIMESTEPS, ge=0, le=TIMESTEPS
    )
    """Guide only at timesteps up to this one, where 1,000 is pure noise. Guiding the noisiest steps
    reduces variety."""
    guidance_above: Annotated[float, Option("sample", metavar="T")] = Field(0, ge=0, le=TIMESTEPS)
    """Guide only at timesteps from this one up. Guiding the last steps changes little."""

    @model_validator(mode="after")
    def _interval_is_in_order(self) -> Self:
        if self.guidance_above > self.guidance_below:
            raise ValueError(
                f"guidance_above ({self.guidance_above:g}) is over guidance_below "
                f"({self.guidance_below:g}), so no step would be guided. Swap them"
            )
        return self


def sample(
    predict: Callable[[Tensor, Tensor, bool], Tensor],
    noise: Tensor,
    objective: Objective,
    config: SamplingConfig,
    limit: float | None = None,
    draw_noise: Callable[[], Tensor] | None = None,
) -> Tensor:
    """`predict(noised, timesteps, conditioned)` calls the model. Data lies within +-`limit`.

    `sde` takes its new noise from `draw_noise`, or else from torch's global generator.
    """
    on_host = objective.sampling_timesteps(config.steps, config.shift)
    is_within = (config.guidance_above <= on_host) & (on_host <= config.guidance_below)
    is_guided = (is_within & (config.guidance != 1)).tolist()
    timesteps = on_host.to(noise.device)

    def estimate(x: Tensor, step: int) -> tuple[Tensor, Tensor]:
        timestep = timesteps[step]
        for_each = timestep.expand(len(x))
        prediction = predict(x, for_each, True).float()
        if is_guided[step]:
            prediction = predict(x, for_each, False).float().lerp(prediction, config.guidance)
        clean = objective.clean_from(x, prediction, timestep)
        if limit is not None:
            clean = clean.clamp(-limit, limit)
        alpha, sigma = objective.levels(timestep, x)
        return clean, (x - alpha * clean) / sigma

    x, before = noise, None
    for step, (now, following) in enumerate(pairwise(timesteps)):
        clean, noise = estimate(x, step)
        alpha, sigma = objective.levels(now, x)
        next_alpha, next_sigma = objective.levels(following, x)
        if config.sampler == "sde":  # the reverse SDE's exact step, if `clean` stays as it is
            kept = (alpha * next_sigma / (sigma * next_alpha)).clamp(max=1)
            new = draw_noise().to(x.device) if draw_noise else torch.randn_like(x)
            noise = kept * noise + (1 - kept.square()).sqrt() * new
        x = next_alpha * clean + next_sigma * noise
        # Divided by alpha + sigma, any path is a straight flow with slope noise - clean.
        slope, scale = noise - clean, next_alpha + next_sigma
        stride = next_sigma / scale - sigma / (alpha + sigma)
        if config.sampler == "ode":
            next_clean, next_noise = estimate(x, step + 1)
            x = x + scale * stride * (next_noise - next_clean - slope) / 2
        elif config.sampler == "multistep" and before:  # Adams-Bashforth
            x = x + scale * stride**2 / before[1] * (slope - before[0]) / 2
        before = slope, stride
    return estimate(x, -1)[0]
