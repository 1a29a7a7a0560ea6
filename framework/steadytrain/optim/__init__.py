"""How weights are updated. Subclass `OptimizerConfig` for an optimizer of your own."""

from steadytrain.optim.optimizers import AdamWConfig, MuonConfig, OptimizerConfig

__all__ = ["AdamWConfig", "MuonConfig", "OptimizerConfig"]
