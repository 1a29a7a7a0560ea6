"""A LoRA's step time, peak memory and checkpoint, beside a diffusers, peft and Accelerate loop.

The base is a random Flux of over 300M parameters in bf16. Both figures start after the first step.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

import pipelines
import steadytrain
from benchmarks.speed.racing import one_round, spread, terms_of
from benchmarks.timing import machine

CONTENDERS = {"peer": ["peft"], "stability=none": ["ours", "stability=none"], "default": ["ours"]}
SIZES = {"num_attention_heads": 8, "attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}
SIZES |= {"num_layers": 4, "num_single_layers": 10, "in_channels": 64, "joint_attention_dim": 1024}


def write_inputs(folder: Path, side: int) -> None:
    pipeline = pipelines.flux(**SIZES)
    pipeline.vae = pipelines.kl_vae(widths=(8,) * 4, latent_channels=16, shift_factor=0.0)
    print(f"The base has {pipeline.transformer.num_parameters() / 1e6:.0f}M parameters")
    pipeline.transformer.bfloat16()
    pipeline.save_pretrained(folder / "base")
    (folder / "images").mkdir()
    for number, word in enumerate(pipelines.WORDS.split()[:8]):
        pixels = np.random.default_rng(number).integers(256, size=(side, side, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"images/{number}.png")
        (folder / f"images/{number}.txt").write_text(word)


def checkpoint_ratio(overrides: list[str], run: Path) -> float:
    """With an EMA, which is the most that one can hold."""
    settings = ["trainer.max_steps=1", "ema.decay=0.99", "data.valid_share=0.1", f"run.dir={run}"]
    steadytrain.train("recipe=text_to_image", *overrides, *settings)
    trained = sum(4 * tensor.numel() for tensor in load_file(run / "model.safetensors").values())
    return sum(file.stat().st_size for file in (run / "checkpoints/last").iterdir()) / trained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "overrides", nargs="*", help="such as trainer.activation_checkpointing=false"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--resolution", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6, help="that each round times")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(folder := Path(scratch), args.resolution)
        overrides = [f"model.pretrained={folder / 'base'}", f"data.train={folder / 'images'}"]
        overrides += [f"data.resolution={args.resolution}", "text_encoder.max_tokens=128"]
        overrides += ["trainer.precision=bf16", f"trainer.device={args.device}"]
        overrides += ["sampling.previews=false", *args.overrides]
        terms = terms_of("text_to_image", overrides, warm_up=1, steps=args.steps, turn=1)
        terms.peers_emulate_fast = terms.peak_is_after_warm_up = True
        rounds = [one_round(CONTENDERS, terms) for _ in range(args.rounds)]
        for name in CONTENDERS:
            print(name)
            for key in ("step", "process_mb", "training_mb"):
                own, peer = (np.array([r[whose][key] for r in rounds]) for whose in (name, "peer"))
                print(
                    f"  {key}: {np.median(own):.4g}, over the peer's {spread(own / peer)}",
                    flush=True,
                )
        ratio = checkpoint_ratio(overrides, folder / "run")
        print(f"A checkpoint is {ratio:.2f} times the trainable weights in fp32")


if __name__ == "__main__":
    main()
