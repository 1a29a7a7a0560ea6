"""Training objectives and samplers, for data of any shape; and images' autoencoders."""

from steadytrain.diffusion.autoencoder import Autoencoder
from steadytrain.diffusion.objectives import DiffusionConfig, Objective
from steadytrain.diffusion.samplers import SamplingConfig, sample

__all__ = ["Autoencoder", "DiffusionConfig", "Objective", "SamplingConfig", "sample"]
