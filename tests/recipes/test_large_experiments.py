"""The experiments at the papers' sizes: built whole, and trained for a step with one block."""

import numpy as np
import pytest
import soundfile
import torch
from diffusers import AutoencoderKL
from PIL import Image

import steadytrain
from helpers import tone_words

ONE_STEP = ["trainer.max_steps=1", "model.depth=1", "run.dir=run"]


def millions_of_parameters(depth, device):
    recipe = steadytrain.load("run").recipe
    recipe.config.model.depth = depth
    with torch.device(device):
        return sum(p.numel() for p in recipe.build_model().parameters()) / 1e6


def test_librispeech(cli, tmp_path):
    subsets = ["train-clean-100", "train-clean-360", "train-other-500", "dev-other", "test-clean"]
    for speaker, subset in enumerate(subsets):
        (chapter := tmp_path / "LibriSpeech" / subset / str(speaker) / "7").mkdir(parents=True)
        soundfile.write(
            chapter / f"{speaker}-7-0000.flac", tone_words("do re mi", take=speaker), 16_000
        )
        (chapter / f"{speaker}-7.trans.txt").write_text(f"{speaker}-7-0000 DO RE MI\n")
    result = cli("train", "experiment=librispeech", "data.root=LibriSpeech", *ONE_STEP)
    result.dir = tmp_path / "run"
    assert "3 train, 1 valid, 1 test" in result.err
    assert result.metrics[0]["train/grad_norm"] > 0
    assert millions_of_parameters(14, "cpu") == pytest.approx(103, rel=0.02)


def test_imagenet256(cli, tmp_path, tiny_dino):
    for number in range(3):
        (folder := tmp_path / "train" / "n01440764").mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(300, 400, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.JPEG")
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    }
    AutoencoderKL(block_out_channels=[2] * 4, norm_num_groups=1, **blocks).save_pretrained("vae")
    given = ["data.root=train", "vae.pretrained=vae", "sampling.steps=1", "sampling.guidance=1"]
    given += [f"repa.teacher={tiny_dino}"]
    result = cli("train", "experiment=imagenet256", *given, *ONE_STEP)
    result.dir = tmp_path / "run"
    assert result.metrics[0]["train/grad_norm"] > 0
    assert result.weights["positions"].shape == (256, 1152)
    assert millions_of_parameters(28, "meta") == pytest.approx(672, rel=0.01)
