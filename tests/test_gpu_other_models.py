"""diffusers' and transformers' models on CUDA."""

import pytest
import torch
import transformers
from test_gpu import CUDA, moved
from torch import nn

import steadytrain
from families import FAMILIES, output_of
from helpers import relative_error

pytestmark = pytest.mark.gpu

FLAGS = [f"stability.fp32_{part}=true" for part in ("residual", "modulation", "norm")]


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_planted_overflow_is_cured(name, autocast):
    family = FAMILIES[name]
    model = family.planted("gate" if family.gates else "stream").to(CUDA)
    inputs = moved(family.inputs())
    exact = output_of(model, inputs, torch.float32)
    nn.Module.to(model, torch.float16)

    def error():
        with torch.autocast(CUDA, torch.float16, enabled=autocast):
            return relative_error(output_of(model, inputs, torch.float16), exact)

    assert not error() < 0.01
    steadytrain.stabilize(model, FLAGS)
    assert error() < 0.01


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_dropout_inside_fused_attention_is_no_fault(precision):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 2, "conv_dim": (32,) * 7, "num_conv_pos_embeddings": 8}
    sizes |= {"attention_dropout": 0.3, "initializer_range": 0.1, "layerdrop": 0.0}
    config = transformers.Wav2Vec2Config(**sizes, feat_extract_norm="layer", mask_time_prob=0.0)
    model = transformers.Wav2Vec2ForCTC(config).to(CUDA).train()
    mask = torch.arange(8000) < torch.tensor([8000, 6000, 7000])[:, None]
    batch = {"input_values": torch.randn(3, 8000), "attention_mask": mask.long()}
    batch["labels"] = torch.randint(1, 30, (3, 5))
    report = steadytrain.diagnose(model, lambda m, b: m(**b).loss, moved(batch), precision)
    assert report.cause is None, report
