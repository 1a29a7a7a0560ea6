"""diffusers' DiT in an Accelerate loop, on images that are ready as one tensor."""

from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from diffusers import DiTTransformer2DModel
from diffusers.training_utils import EMAModel

from benchmarks.speed.contenders.contest import Stopwatch, Terms
from steadytrain.data import read_images, to_pixels
from steadytrain_recipes.dit.recipe import EMBEDDED


def main(terms: Terms) -> None:
    stopwatch = Stopwatch(terms)
    sizes, data, trainer = (terms.config[key] for key in ("model", "data", "trainer"))
    precision = trainer["precision"].replace("fp32", "no")
    accelerator = Accelerator(cpu=terms.device == "cpu", mixed_precision=precision)
    corpus = read_images(EMBEDDED, "train")
    assert corpus
    pixels = [to_pixels(corpus.picture(n), data["image_size"], 1) for n in range(len(corpus.ids))]
    images = torch.from_numpy(np.array(pixels)).to(accelerator.device)
    labels = torch.tensor(list(map(int, corpus.labels)), device=accelerator.device)

    dit: Any = DiTTransformer2DModel(
        num_attention_heads=sizes["heads"],
        attention_head_dim=sizes["width"] // sizes["heads"],
        in_channels=1,
        num_layers=sizes["depth"],
        sample_size=data["image_size"],
        patch_size=sizes["patch_size"],
        num_embeds_ada_norm=10,
    )
    stopwatch.built()
    dit.to(accelerator.device)
    ema = EMAModel(dit.parameters(), foreach=True)
    for block in dit.transformer_blocks if trainer["compile"] else ():
        block.compile()
    optimizer = torch.optim.AdamW(dit.parameters(), terms.config["optim"]["lr"], fused=True)
    model, optimizer = accelerator.prepare(dit, optimizer)
    while True:
        rows = torch.randint(len(images), (data["batch_size"],), device=accelerator.device)
        clean, times = images[rows], torch.rand(len(rows), device=accelerator.device)
        noise = torch.randn_like(clean)
        noised = clean.lerp(noise, times[:, None, None, None])
        prediction = model(noised, 1000 * times, labels[rows]).sample
        accelerator.backward(torch.nn.functional.mse_loss(prediction.float(), noise - clean))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ema.step(dit.parameters())
        stopwatch(len(rows))


if __name__ == "__main__":
    with (given := Terms.given()).peers_matmuls():
        main(given)
