"""A plain Hydra application: python train.py recipe=asr_ctc optim.lr=4e-3"""

import hydra
from omegaconf import DictConfig

import steadytrain


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config: DictConfig) -> float | None:
    try:
        return steadytrain.train(config).score  # the monitored metric, for a sweeper
    except steadytrain.TrainingError:
        return float("inf")  # a bad trial


if __name__ == "__main__":
    main()
