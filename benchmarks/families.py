"""Tiny, unedited models of diffusers and transformers, with an overflow planted in each.

The tests use them too. Every layer's result fits fp16; only a sum, or a gate's product, does not.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from steadytrain.stability.precision import call_rounded

WIDTH, TEXT = 32, 16
Inputs = dict[str, Any]


@dataclass
class Family:
    build: Callable[[], Any]
    inputs: Callable[[], Inputs]
    branches: list[str]
    """The layers that end two branches of one stream, in two blocks."""
    gates: list[tuple[str, int]] | None = None
    """For each branch, the layer that makes its gate, and which of its chunks that is."""

    def planted(self, where: str | None) -> nn.Module:
        """In fp32, with weights that fp16 holds exactly. `where` is "stream", "gate" or None."""
        torch.manual_seed(0)
        model = self.build().eval()
        for number, name in enumerate(self.branches if where else ()):
            size, gate = (
                (2000, 50) if where == "gate" else (20_000, 2) if self.gates else (40_000, 1)
            )
            _fix_channels(model.get_submodule(name), 0, size, size / 3)
            if self.gates:
                layer, chunk = self.gates[number]
                _fix_channels(model.get_submodule(layer), chunk * WIDTH, gate, gate)
        return model.half().float()


@torch.no_grad()
def _fix_channels(layer: Any, first: int, *values: float) -> None:
    """Make a few outputs constant, as the massive channels of large models nearly are.

    It takes two of different sizes for a clip to show behind a norm.
    """
    if layer.weight.ndim == 1:  # a norm, which gives values near 1
        layer.weight.fill_(values[0] / 2.5)
        return
    if layer.bias is None:
        layer.bias = nn.Parameter(torch.zeros(len(layer.weight)))
    for channel, value in enumerate(values, first):
        layer.weight[channel], layer.bias[channel] = 0, value


def output_of(model: nn.Module, inputs: Inputs, dtype: torch.dtype) -> Tensor:
    def cast(value: Any) -> Any:
        if isinstance(value, list):
            return [cast(item) for item in value]
        return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    output = model(**{name: cast(value) for name, value in inputs.items()})[0]
    return torch.stack(output) if isinstance(output, list) else output


class HalfShare(TorchDispatchMode):
    """Counts matmul FLOPs apart from the doctor, and spares a CPU its slow fp16 kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.flops: Counter[bool] = Counter()

    @property
    def share(self) -> float:
        return self.flops[True] / self.flops.total()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = call_rounded(func, args, kwargs or {}), func.overloadpacket.__name__
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            self.flops[result.dtype.itemsize == 2] += result.numel() * args[-1].shape[-2]
        elif name == "convolution":
            self.flops[result.dtype.itemsize == 2] += result.numel() * args[1][0].numel()
        elif name.startswith("_scaled_dot_product"):
            self.flops[args[0].dtype.itemsize == 2] += 2 * args[0].numel() * args[1].shape[-2]
        return result


def _text(tokens: int = 8) -> Tensor:
    return torch.randn(2, tokens, TEXT)


def _sigmas() -> Tensor:
    return torch.tensor([0.25, 0.75])


def _packed(axes: int, **more: Any) -> Inputs:
    ids = {"img_ids": torch.randint(8, (64, axes)).float(), "txt_ids": torch.zeros(8, axes)}
    inputs = {"hidden_states": torch.randn(2, 64, 4), "encoder_hidden_states": _text()}
    return inputs | {"timestep": _sigmas(), **(ids if axes else {}), **more}


def _in_blocks(template: str, blocks: tuple[int, ...] = (0, 1)) -> list[str]:
    return [template.format(block) for block in blocks]


def _gates(template: str, chunk: int) -> list[tuple[str, int]]:
    return [(name, chunk) for name in _in_blocks(template)]


_HEADS: dict[str, Any] = {"num_attention_heads": 2, "attention_head_dim": WIDTH // 2}
_PACKED = _HEADS | {"in_channels": 4, "num_layers": 3, "joint_attention_dim": TEXT}
_COSMOS = _HEADS | {"in_channels": 4, "out_channels": 4, "num_layers": 3, "text_embed_dim": TEXT}
_COSMOS |= {"adaln_lora_dim": 8, "max_size": (1, 16, 16), "concat_padding_mask": False}
_FLUX = _PACKED | {"num_single_layers": 2, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
_FLUX2 = _PACKED | {"num_single_layers": 2, "axes_dims_rope": (4, 4, 4, 4)}
_FLUX2 |= {"timestep_guidance_channels": 16, "guidance_embeds": False}
_QWEN = _PACKED | {"out_channels": 1, "axes_dims_rope": (4, 6, 6)}
_Z_IMAGE: dict[str, Any] = {"in_channels": 4, "dim": WIDTH, "n_layers": 4, "n_refiner_layers": 1}
_Z_IMAGE |= {"n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": TEXT, "axes_dims": [4, 6, 6]}
_WAV2VEC2: dict[str, Any] = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 3}
_WAV2VEC2 |= {"num_attention_heads": 2, "conv_dim": (8,) * 7, "num_conv_pos_embeddings": 8}
_WAV2VEC2 |= {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "layerdrop": 0.0}
_WHISPER: dict[str, Any] = {"d_model": WIDTH, "num_mel_bins": 16, "max_source_positions": 20}
_WHISPER |= {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_WHISPER |= {"decoder_start_token_id": 1}
for _side in ("encoder", "decoder"):
    _WHISPER |= {f"{_side}_layers": 3, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 64}
_T5: dict[str, Any] = {"d_model": WIDTH, "d_kv": 16, "d_ff": 64, "num_layers": 3, "num_heads": 2}


def _z_image() -> nn.Module:
    model: Any = diffusers.ZImageTransformer2DModel(**_Z_IMAGE)
    for token in (model.x_pad_token, model.cap_pad_token):  # it leaves them as raw memory
        nn.init.normal_(token)
    return model


def _tokens() -> Tensor:
    return torch.randint(3, 64, (2, 9))


FAMILIES = {
    "cosmos": Family(
        lambda: diffusers.CosmosTransformer3DModel(**_COSMOS, extra_pos_embed_type=None),
        lambda: _packed(0, hidden_states=torch.randn(2, 4, 1, 16, 16)),
        _in_blocks("transformer_blocks.{}.ff.net.2"),
        _gates("transformer_blocks.{}.norm3.linear_2", 2),
    ),
    "flux": Family(
        lambda: diffusers.FluxTransformer2DModel(**_FLUX),
        lambda: _packed(3, pooled_projections=torch.randn(2, 8)),
        ["transformer_blocks.2.ff.net.2", "single_transformer_blocks.0.proj_out"],
        [("transformer_blocks.2.norm1.linear", 5), ("single_transformer_blocks.0.norm.linear", 2)],
    ),
    "flux2": Family(
        lambda: diffusers.Flux2Transformer2DModel(**_FLUX2),
        lambda: _packed(4),
        _in_blocks("transformer_blocks.{}.ff.linear_out"),
        [("double_stream_modulation_img.linear", 5)] * 2,
    ),
    "qwen_image": Family(
        lambda: diffusers.QwenImageTransformer2DModel(**_QWEN),
        lambda: _packed(0, img_shapes=[(1, 8, 8)] * 2),
        _in_blocks("transformer_blocks.{}.img_mlp.net.2"),
        _gates("transformer_blocks.{}.img_mod.1", 5),
    ),
    "z_image": Family(
        _z_image,
        lambda: {"x": [*torch.randn(2, 4, 1, 24, 24)], "t": _sigmas(), "cap_feats": [*_text()]},
        [
            "context_refiner.0.attention_norm2",
            "context_refiner.0.ffn_norm2",
            *_in_blocks("layers.{}.ffn_norm2", (0, 1, 2, 3)),
        ],
    ),
    "wav2vec2": Family(
        lambda: transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**_WAV2VEC2)),
        lambda: {"input_values": torch.randn(2, 6000)},
        _in_blocks("wav2vec2.encoder.layers.{}.feed_forward.output_dense"),
    ),
    "whisper": Family(
        lambda: transformers.WhisperForConditionalGeneration(
            transformers.WhisperConfig(**_WHISPER)
        ),
        lambda: {"input_features": torch.randn(2, 16, 40), "decoder_input_ids": _tokens()},
        _in_blocks("model.encoder.layers.{}.fc2") + _in_blocks("model.decoder.layers.{}.fc2"),
    ),
    "t5": Family(
        lambda: transformers.T5EncoderModel(transformers.T5Config(**_T5, vocab_size=64)),
        lambda: {"input_ids": _tokens()},
        _in_blocks("encoder.block.{}.layer.1.DenseReluDense.wo"),
    ),
}
