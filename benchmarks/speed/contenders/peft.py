"""A Flux LoRA in a diffusers, peft and Accelerate loop, on ready tensors."""

from typing import Any

import peft
import torch
from accelerate import Accelerator
from diffusers import FluxPipeline, FluxTransformer2DModel

from benchmarks.speed.contenders.contest import Stopwatch, Terms

LAYERS = (
    r".*blocks.*\.(to_[qkv]|to_out\.0|add_._proj|to_add_out|net\.0\.proj|net\.2|proj_(mlp|out))"
)
_IMAGES, _REDUCTION = 8, 8


def main(terms: Terms) -> None:
    stopwatch, config = Stopwatch(terms), terms.config
    accelerator = Accelerator(cpu=terms.device == "cpu", mixed_precision="bf16")
    device, rank, rows = (
        accelerator.device,
        config["model"]["lora_rank"],
        config["data"]["batch_size"],
    )
    flux: Any = FluxTransformer2DModel.from_pretrained(
        config["model"]["pretrained"], subfolder="transformer", torch_dtype=torch.bfloat16
    )
    flux.requires_grad_(False).to(device).train()
    flux.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=LAYERS))
    trained = [parameter for parameter in flux.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    if config["trainer"]["activation_checkpointing"]:
        flux.enable_gradient_checkpointing()
    side, tokens = (
        config["data"]["resolution"] // (2 * _REDUCTION),
        config["text_encoder"]["max_tokens"],
    )
    sizes = flux.config
    latents = torch.randn(_IMAGES, side * side, sizes.in_channels)
    texts = torch.randn(_IMAGES, tokens, sizes.joint_attention_dim)
    pooled = torch.randn(_IMAGES, sizes.pooled_projection_dim)
    ids = FluxPipeline._prepare_latent_image_ids(1, side, side, device, torch.float32)
    stopwatch.built()
    optimizer = torch.optim.AdamW(trained, config["optim"]["lr"], fused=True)
    model, optimizer = accelerator.prepare(flux, optimizer)
    while True:
        picks = torch.randint(_IMAGES, (rows,))
        clean, sigmas = latents[picks].to(device), torch.rand(rows, device=device)
        noise = torch.randn_like(clean)
        velocity = model(
            hidden_states=clean.lerp(noise, sigmas[:, None, None]),
            timestep=sigmas,
            guidance=torch.ones_like(sigmas),
            encoder_hidden_states=texts[picks].to(device),
            pooled_projections=pooled[picks].to(device),
            img_ids=ids,
            txt_ids=ids.new_zeros(tokens, 3),
        ).sample
        accelerator.backward(torch.nn.functional.mse_loss(velocity.float(), noise - clean))
        accelerator.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        stopwatch(rows)


if __name__ == "__main__":
    with (given := Terms.given()).peers_matmuls():
        main(given)
