"""The config groups. A Hydra application adds them as pkg://steadytrain.conf."""
