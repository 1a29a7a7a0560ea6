"""Calculate the GPU memory of a LoRA on each family at its published size. Nothing is measured.

Weights are counted on the meta device. A block's activations are those that a narrow copy of it
saves for backward in bf16 with the default flags, scaled by tokens times width.
"""

from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import diffusers
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from steadytrain import Guards, Stability
from steadytrain.diffusion.autoencoder import TILE, TILE_STRIDE
from steadytrain.pretrained import add_lora, quiet
from steadytrain.stability.precision import autocast, fast_matmuls
from steadytrain_recipes.text_to_image import Conditioning, Family
from steadytrain_recipes.text_to_image.families import FAMILIES
from steadytrain_recipes.text_to_image.transformer import (
    layers_to_adapt,
    linear_layers_of_blocks,
)

RANK, IMAGE_TOKENS, TEXT_TOKENS, GPUS = 16, 4096, 512, (16, 24, 80)
BYTES_OF_A_TRAINED_WEIGHT = 16  # with its gradient and AdamW's two moments, all in fp32
CONTEXT_GB = 1.0  # assumed: CUDA's own
_CPU = torch.device("cpu")


class Model(NamedTuple):
    pipeline: str
    transformer: str
    sizes: dict[str, Any]
    """Where they differ from diffusers' defaults."""
    text_encoders_gb: float
    """From their published parameter counts, in bf16."""


def _klein(double: int, single: int, heads: int, text: int) -> dict[str, Any]:
    sizes = {"num_layers": double, "num_single_layers": single, "num_attention_heads": heads}
    return sizes | {"joint_attention_dim": text, "guidance_embeds": False}


_ANIMA = {"num_attention_heads": 16, "extra_pos_embed_type": None}
MODELS = {
    "Anima": Model("AnimaModularPipeline", "CosmosTransformer3DModel", _ANIMA, 1.5),
    "FLUX.1 dev": Model("FluxPipeline", "FluxTransformer2DModel", {"guidance_embeds": True}, 9.8),
    "FLUX.2 klein 4B": Model(
        "Flux2Pipeline", "Flux2Transformer2DModel", _klein(5, 20, 24, 7680), 8
    ),
    "FLUX.2 klein 9B": Model(
        "Flux2Pipeline", "Flux2Transformer2DModel", _klein(8, 24, 32, 12288), 16.4
    ),
    "FLUX.2 dev": Model("Flux2Pipeline", "Flux2Transformer2DModel", {}, 48),
    "Qwen-Image": Model("QwenImagePipeline", "QwenImageTransformer2DModel", {}, 16.6),
    "Z-Image": Model("ZImagePipeline", "ZImageTransformer2DModel", {}, 8),
}


def with_lora(model: Model, family: Family, rank: int, **changes: Any) -> Any:
    transformer = (
        getattr(diffusers, model.transformer).from_config(model.sizes | changes).bfloat16()
    )
    add_lora(transformer, layers_to_adapt(transformer, [], family), rank, rank)
    return transformer


def blocks_of(transformer: nn.Module) -> list[nn.Module]:
    return [
        b for stack in transformer.children() if isinstance(stack, nn.ModuleList) for b in stack
    ]


def width_of(config: Any) -> int:
    return config.get("dim") or config.num_attention_heads * config.attention_head_dim


def saved_per_value(model: Model, family: Family) -> float:
    """The bytes that the largest block saves, for each token and channel of its stream."""
    narrow = {"num_attention_heads": 2, "n_heads": 2, "n_kv_heads": 2, "dim": 256}
    narrow |= dict.fromkeys(["num_layers", "num_single_layers", "n_layers"], 2)
    narrow |= dict.fromkeys(["joint_attention_dim", "text_embed_dim", "cap_feat_dim"], 64)
    with quiet():  # each model ignores the others' names for its sizes
        transformer = with_lora(model, family, 1, **narrow)
    Guards(transformer, Stability())
    storages: list[dict[int, int]] = [{}]
    weights = {p.untyped_storage().data_ptr() for p in transformer.parameters()}

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            storages[-1][storage.data_ptr()] = storage.nbytes()
        return tensor

    for block in blocks_of(transformer):
        block.register_forward_pre_hook(lambda *_: storages.append({}))
    config, side, text = transformer.config, 32 * family.patch_size, 128
    is_packed = model.pipeline.startswith(("Flux", "Qwen"))
    latents = torch.randn(1, config.in_channels // family.patch_size ** (2 * is_packed), side, side)
    embeddings = {"text": torch.randn(1, text, 64), "pooled": torch.randn(1, 768)}
    given = Conditioning(torch.rand(1), embeddings, [text], torch.ones(1))
    saving = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with fast_matmuls(_CPU, "bf16"), autocast(_CPU, "bf16"), saving:
        family.velocity(transformer, latents, given)
    return max(sum(saved.values()) for saved in storages) / ((32 * 32 + text) * width_of(config))


class Peak(TorchDispatchMode):
    """The most bytes that the results of operations hold at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.held: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(result := func(*args, **kwargs or {}), Tensor):
            self.held[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.bytes = max(self.bytes, sum(self.held.values()))
        return result


@cache
def decoding_gb(is_qwens: bool, is_tiled: bool = True) -> float:
    """Of the fp32 VAE and a preview. Anima has Qwen's VAE, and the others one like Flux2's."""
    kind = getattr(diffusers, "AutoencoderKLQwenImage" if is_qwens else "AutoencoderKLFlux2")
    with torch.device("meta"), torch.no_grad():
        vae = kind()
        if is_qwens and is_tiled:
            vae.enable_tiling(TILE, TILE, TILE_STRIDE, TILE_STRIDE)
        with Peak() as peak:
            vae.decode(torch.zeros((1, 16, 1, 128, 128) if is_qwens else (1, 32, 128, 128)))
    return (peak.bytes + 4 * sum(p.numel() for p in vae.parameters())) / 1e9


def row(name: str, model: Model) -> str:
    family = FAMILIES[model.pipeline]()
    with torch.device("meta"):
        transformer = with_lora(model, family, RANK)
    trained = sum(p.numel() for p in transformer.parameters() if p.requires_grad)
    frozen = sum(p.numel() for p in transformer.parameters()) - trained
    layers = linear_layers_of_blocks(transformer).values()
    in_fp8 = sum(layer.weight.numel() for layer in layers if not layer.weight.requires_grad)
    values = (IMAGE_TOKENS + TEXT_TOKENS) * width_of(transformer.config)
    # Each block's input in fp32, and one block's activations with as much again for gradients.
    activations = values * (4 * len(blocks_of(transformer)) + 2 * saved_per_value(model, family))
    decoding = decoding_gb(model.pipeline.startswith(("Anima", "Qwen")))
    rest = CONTEXT_GB + trained * BYTES_OF_A_TRAINED_WEIGHT / 1e9 + max(activations / 1e9, decoding)
    needs = {"bf16": rest + 2 * frozen / 1e9, "fp8": rest + (2 * frozen - in_fp8) / 1e9}
    cells = [f"{frozen / 1e9:.1f}B", *(f"{gb:.0f}" for gb in needs.values())]
    cells.append(f"{model.text_encoders_gb:.0f}")
    for size in GPUS:
        capacity = size * 2**30 / 1e9
        fitting = next((dtype for dtype, gb in needs.items() if gb <= capacity), None)
        note = "*" * (model.text_encoders_gb + CONTEXT_GB > capacity)
        cells.append(f"{fitting}{note}" if fitting else "no")
    return f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    titles = ["Model", "Parameters", "GB in bf16", "GB in fp8", "Text encoders' GB"]
    print(f"| {' | '.join([*titles, *(f'{size} GB GPU' for size in GPUS)])} |")
    print("|---" * (len(titles) + len(GPUS)) + "|")
    for name, model in MODELS.items():
        print(row(name, model), flush=True)
    print(
        f"A preview: {decoding_gb(False):.1f} GB. With Qwen's VAE: {decoding_gb(True):.1f} GB,",
        end="",
    )
    print(f" or {decoding_gb(True, is_tiled=False):.1f} GB without tiles.")
