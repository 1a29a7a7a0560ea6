"""Does a LoRA teach a pipeline something new? Fashion-MNIST's sneakers, in under 30 minutes.

    python -m benchmarks.quality.sneakers OUT [--data FOLDER] [--shifts 1 2 6]

It trains a small VAE and then a small Flux on the other nine classes, with t5-small for the text.
A LoRA on 50 sneakers follows. The stock pipeline draws OUT/with_lora/7/*.png and
OUT/without_lora/7/*.png. Stages that OUT already holds are not repeated.
"""

import argparse
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

import pipelines
from steadytrain.cli import main as steadytrain
from steadytrain.data import ImageCorpus, read_images, to_pixels

NAMES = ["t-shirt", "pair of trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker"]
CAPTIONS = [f"a {name}" for name in (*NAMES, "bag", "boot")]
SNEAKER, SIDE, TOKENS, DRAWN, LORA_IMAGES, BASE_IMAGES = 7, 32, 8, 200, 50, 18_000
VAE_STEPS, BASE_STEPS, LORA_STEPS = 1000, 2500, 600
LOW_SHIFT = 0.25
SHARED = [
    *("recipe=text_to_image", f"data.resolution={SIDE}", f"text_encoder.max_tokens={TOKENS}"),
    *("trainer.device=cpu", "trainer.precision=fp32", "trainer.activation_checkpointing=false"),
    "sampling.guidance=2",
]
_diffusers: Any = diffusers


def pixels_of(corpus: ImageCorpus, indices: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.array([to_pixels(corpus.picture(n), SIDE, 3) for n in indices]))


def write_images(corpus: ImageCorpus, indices: Sequence[int], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index in indices:
        corpus.picture(index).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(CAPTIONS[int(corpus.labels[index])])


def trained_vae(images: Tensor) -> Any:
    vae = pipelines.kl_vae(widths=(16, 32, 32), latent_channels=4)
    optimizer = torch.optim.AdamW(vae.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=VAE_STEPS)
    for rows in torch.randint(len(images), (VAE_STEPS, 32)):
        posterior = vae.encode(images[rows]).latent_dist
        error = (vae.decode(posterior.sample()).sample - images[rows]).square().mean()
        (error + 1e-5 * posterior.kl().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        latents = vae.encode(images[:512]).latent_dist.sample()
    vae.register_to_config(
        scaling_factor=1 / latents.std().item(), shift_factor=latents.mean().item()
    )
    return vae


def untrained_pipeline(vae: Any) -> Any:
    """Flux also wants CLIP's pooled text. A random CLIP that knows no word adds nothing."""
    sizes = {"num_attention_heads": 4, "attention_head_dim": 32, "axes_dims_rope": (4, 14, 14)}
    sizes |= {"in_channels": 16, "joint_attention_dim": 512, "pooled_projection_dim": 8}
    return _diffusers.FluxPipeline(
        _diffusers.FlowMatchEulerDiscreteScheduler(),
        vae,
        pipelines.clip(8),
        pipelines.tokenizer(model_max_length=2),
        transformers.T5EncoderModel.from_pretrained("google-t5/t5-small"),
        transformers.AutoTokenizer.from_pretrained("google-t5/t5-small"),
        _diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=3, **sizes),
    )


def run(*arguments: object) -> None:
    if status := steadytrain(list(map(str, arguments))):
        raise SystemExit(status)


def train_base(corpus: ImageCorpus, out: Path) -> None:
    others = [n for n, label in enumerate(corpus.labels) if int(label) != SNEAKER][:BASE_IMAGES]
    if not (out / "untrained").exists():
        write_images(corpus, others, out / "others")
        untrained_pipeline(trained_vae(pixels_of(corpus, others))).save_pretrained(
            out / "untrained"
        )
    settings = [f"model.pretrained={out / 'untrained'}", "model.lora_rank=null", "optim=muon"]
    settings += [f"data.train={out / 'others'}", "data.batch_size=64", "data.caption_dropout=0.1"]
    settings += [f"trainer.max_steps={BASE_STEPS}", "optim.lr=3e-3", "data.valid_share=0.01"]
    settings += ["trainer.validate_every=500", f"sampling.prompts=[{','.join(CAPTIONS)}]"]
    run("train", *SHARED, *settings, f"run.dir={out / 'base_run'}")
    run("export", out / "base_run", "--out", out / "base_export", "--format", "diffusers")
    shutil.copytree(out / "untrained", out / "base", dirs_exist_ok=True)
    shutil.copytree(out / "base_export/transformer", out / "base/transformer", dirs_exist_ok=True)


def train_lora(corpus: ImageCorpus, out: Path, shift: float | None) -> Path:
    """Returns the export."""
    sneakers = [n for n, label in enumerate(corpus.labels) if int(label) == SNEAKER]
    write_images(corpus, sneakers[:LORA_IMAGES], out / "sneakers")
    write_images(corpus, sneakers[-DRAWN:], out / "other_sneakers")
    settings = [f"model.pretrained={out / 'base'}", f"data.train={out / 'sneakers'}"]
    settings += ["data.batch_size=16", f"trainer.max_steps={LORA_STEPS}", "optim.lr=1e-3"]
    settings += ["trainer.validate_every=150", "sampling.per_prompt=4"]
    settings += ["sampling.prompts=[a sneaker,a dress]", f"diffusion.shift={shift or 'null'}"]
    export = out / (f"lora_shift_{shift:g}" if shift else "lora")
    run("train", *SHARED, *settings, f"run.dir={export}_run")
    run("export", f"{export}_run", "--out", export, "--format", "diffusers")
    print("The loss on other sneakers, at low noise levels:")
    run("eval", f"{export}_run", out / "other_sneakers", f"diffusion.shift={LOW_SHIFT}", "--json")
    return export


def draw(pipeline: Any, folder: Path) -> list[Image.Image]:
    """Unguided, with the pipeline's default steps."""
    pictures = pipeline(
        CAPTIONS[SNEAKER],
        height=SIDE,
        width=SIDE,
        num_images_per_prompt=DRAWN,
        max_sequence_length=TOKENS,
        generator=torch.Generator().manual_seed(0),
    ).images
    (folder / str(SNEAKER)).mkdir(parents=True, exist_ok=True)
    for number, picture in enumerate(pictures):
        picture.save(folder / str(SNEAKER) / f"{number:04d}.png")
    return pictures


def share_of_sneakers(pictures: list[Image.Image], judges: ImageCorpus) -> float:
    """By a vote of the five nearest among images that nothing here has trained on."""
    known = pixels_of(judges, range(len(judges.ids)))[:, 0].flatten(1)
    drawn = torch.from_numpy(np.array([to_pixels(picture, SIDE, 1) for picture in pictures]))
    nearest = torch.cdist(drawn.flatten(1), known).topk(5, largest=False).indices
    votes = torch.tensor(list(map(int, judges.labels)))[nearest]
    return float((votes.mode().values == SNEAKER).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist", help="IDX files")
    parser.add_argument("--shifts", type=float, nargs="+", default=[None], help="a LoRA for each")
    args, started = parser.parse_args(), time.monotonic()
    corpus, judges = read_images(args.data, "train"), read_images(args.data, "test")
    assert corpus and judges
    torch.manual_seed(0)
    train_base(corpus, args.out)
    pipeline = pipelines.load(args.out / "base")
    without = share_of_sneakers(draw(pipeline, args.out / "without_lora"), judges)
    print(f"Sneakers among {DRAWN} images without a LoRA: {without:.1%}")
    for shift in args.shifts:
        pipeline.load_lora_weights(export := train_lora(corpus, args.out, shift))
        share = share_of_sneakers(draw(pipeline, args.out / f"with_{export.name}"), judges)
        pipeline.unload_lora_weights()
        print(f"Sneakers among {DRAWN} images with {export.name}: {share:.1%}")
    print(f"{(time.monotonic() - started) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
