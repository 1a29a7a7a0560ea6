"""diffusers' DiT, trained by flow matching for some minutes. It is the peer in `image_race`.

It has what a careful user would add: bf16 where it is faster, an EMA, flips, logit-normal
timesteps, and a rate that decays to zero. Its images are decoded before its clock starts.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.training_utils import EMAModel
from torch import Tensor

from benchmarks.quality.image_judge import autocast, load_images
from steadytrain.distributed.cpu import tune_process
from steadytrain.distributed.device import best_precision

SAMPLER_STEPS, SAMPLER_SHIFT = 24, 3  # the shift that was best for our own models
_diffusers: Any = diffusers


def train(args: argparse.Namespace) -> None:
    images, labels = load_images(args.images, args.size)
    classes = int(labels.max()) + 1
    torch.manual_seed(0)
    model = _diffusers.DiTTransformer2DModel(
        num_attention_heads=args.width // args.head_width,
        attention_head_dim=args.head_width,
        in_channels=3,
        num_layers=args.depth,
        sample_size=args.size,
        patch_size=args.patch,
        num_embeds_ada_norm=classes,
    ).eval()  # in training mode, each block would drop the labels of other images
    for block in model.transformer_blocks:  # adaLN-Zero, which diffusers leaves to the user
        torch.nn.init.zeros_(block.norm1.linear.weight)
        torch.nn.init.zeros_(block.norm1.linear.bias)
    torch.nn.init.zeros_(model.proj_out_2.weight)
    ema = EMAModel(model.parameters(), decay=0.999, foreach=True)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)

    started, steps = time.monotonic(), 0
    while (done := (time.monotonic() - started) / 60 / args.minutes) < 1:
        optimizer.param_groups[0]["lr"] = args.lr * min(done / 0.05, (1 - done) / 0.95)
        rows = torch.randint(len(images), (args.batch,))
        is_flipped = torch.rand(args.batch, 1, 1, 1) < 0.5
        clean = images[rows].flip(-1).where(is_flipped, images[rows])
        shown = labels[rows].where(torch.rand(args.batch) > 0.1, classes)
        times, noise = torch.randn(args.batch).sigmoid(), torch.randn_like(clean)
        with autocast():
            noised = clean.lerp(noise, times[:, None, None, None])
            prediction = model(noised, 1000 * times, shown).sample
        torch.nn.functional.mse_loss(prediction.float(), noise - clean).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ema.step(model.parameters())
        steps += 1
    ema.copy_to(model.parameters())
    model.save_pretrained(args.out)
    print(f"{args.out.name}: {steps} steps of {args.batch} images")


@torch.inference_mode()
def draw(folder: Path, count: int, guidance: float) -> Tensor:
    """Equally many images of each class, by diffusers' Euler sampler."""
    model = _diffusers.DiTTransformer2DModel.from_pretrained(folder)
    classes, size = model.config.num_embeds_ada_norm, model.config.sample_size
    scheduler = _diffusers.FlowMatchEulerDiscreteScheduler(shift=SAMPLER_SHIFT)
    rng, drawn = torch.Generator().manual_seed(0), []
    for labels in (torch.arange(count) % classes).split(100):
        x = torch.randn(len(labels), 3, size, size, generator=rng)
        scheduler.set_timesteps(SAMPLER_STEPS)
        for timestep in scheduler.timesteps:
            with autocast():
                free, led = (
                    model(x, timestep.expand(len(x)), shown).sample.float()
                    for shown in (torch.full_like(labels, classes), labels)
                )
            x = scheduler.step(free.lerp(led, guidance), timestep, x).prev_sample
        drawn.append(x)
    return torch.cat(drawn)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    sizes = {"size": 32, "patch": 4, "width": 128, "head-width": 32, "depth": 4, "batch": 64}
    for name, default in (sizes | {"lr": 2e-3, "minutes": 16.0}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    tune_process(best_precision(torch.device("cpu")), has_varying_shapes=False)
    train(parser.parse_args())


if __name__ == "__main__":
    main()
