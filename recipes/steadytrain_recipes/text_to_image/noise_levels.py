"""Draw the noise levels of flow matching, shifted for each image's size."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from steadytrain.diffusion import DiffusionConfig, Objective
from steadytrain_recipes.text_to_image.buckets import Size
from steadytrain_recipes.text_to_image.config import FlowConfig

TIMESTEPS = 1000
"""An objective's timestep at pure noise."""


class NoiseLevels:
    def __init__(self, config: FlowConfig, scheduler: Mapping[str, Any], token_side: int) -> None:
        """`scheduler` has the keys of a scheduler's config, and `token_side` is in pixels."""
        self._timesteps, self._flows = config.timesteps, dict[Size, Objective]()
        self._shift, self._scheduler, self._token_side = config.shift, scheduler, token_side

    def shift(self, size: Size) -> float:
        tokens = size[0] * size[1] // self._token_side**2
        return self._shift or scheduler_shift(self._scheduler, tokens)

    def describe(self, size: Size) -> str:
        rng, draws = np.random.default_rng(0), 4000
        low = sum(self.draw(rng, size) < 0.5 for _ in range(draws)) / draws
        shift = f"a shift of {self.shift(size):.3g} at {size[0]} x {size[1]}"
        return f"{shift}, so {low:.0%} are below 0.5"

    def draw(self, rng: np.random.Generator, size: Size) -> float:
        if size not in self._flows:
            config = DiffusionConfig(timesteps=self._timesteps, shift=self.shift(size))
            self._flows[size] = config.build()
        return self._flows[size].draw_timestep(rng) / TIMESTEPS


def scheduler_shift(config: Mapping[str, Any], tokens: int) -> float:
    """What a flow-matching scheduler with this config uses for an image of so many tokens."""
    if not config.get("use_dynamic_shifting"):
        return config.get("shift", 1.0)
    fewest, most = config["base_image_seq_len"], config["max_image_seq_len"]
    share = (tokens - fewest) / (most - fewest)
    mu = config["base_shift"] + share * (config["max_shift"] - config["base_shift"])
    return mu if config.get("time_shift_type") == "linear" else math.exp(mu)
