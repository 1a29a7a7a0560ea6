"""Whisper's step time and peak memory with the default guards, beside Seq2SeqTrainer's.

Both figures start after the first step. Our time includes reading audio and computing features.
"""

import argparse

import numpy as np
import torch

from benchmarks.speed.racing import one_round, spread, terms_of
from benchmarks.timing import machine
from steadytrain_recipes import SPOKEN_DIGITS

CONTENDERS = {"Seq2SeqTrainer": ["seq2seq"], "steadytrain": ["ours"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as model.lora_rank=16")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10, help="that each round times")
    args = parser.parse_args()
    print(machine())
    overrides = [f"data.train={SPOKEN_DIGITS / 'train.jsonl'}", "model.language=en"]
    overrides += [f"trainer.device={args.device}", "data.workers=auto", *args.overrides]
    terms = terms_of("whisper", overrides, warm_up=1, steps=args.steps, turn=1)
    terms.peers_emulate_fast = terms.config["trainer"]["precision"] != "fp32"
    terms.peak_is_after_warm_up = True
    rounds = [one_round(CONTENDERS, terms) for _ in range(args.rounds)]
    for key in ("step", "process_mb", "training_mb"):
        peer, own = (np.array([each[name][key] for each in rounds]) for name in CONTENDERS)
        figures = f"{np.median(own):.4g} against {np.median(peer):.4g}"
        print(f"{key}: {figures}, over the peer's {spread(own / peer)}")


if __name__ == "__main__":
    main()
