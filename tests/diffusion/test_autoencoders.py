"""The kinds of image autoencoder that diffusers has, tiny and random."""

import diffusers
import pytest
import torch

import pipelines
import steadytrain
from helpers import CPU
from steadytrain.diffusion import Autoencoder

DC = {f"{side}_block_out_channels": (8, 8) for side in ("encoder", "decoder")}
DC |= {f"{side}_layers_per_block": (1, 1) for side in ("encoder", "decoder")}
DC |= {f"{side}_qkv_multiscales": ((), ()) for side in ("encoder", "decoder")}
TINY = {f"{side}_block_out_channels": (8, 8) for side in ("encoder", "decoder")}
TINY |= {f"num_{side}_blocks": (1, 1) for side in ("encoder", "decoder")}
WAN = {"base_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [False]}
KINDS = {
    "dc": (lambda: diffusers.AutoencoderDC(latent_channels=4, **DC), (4, 8, 12)),
    "tiny": (lambda: diffusers.AutoencoderTiny(**TINY), (4, 8, 12)),
    "vq": (lambda: pipelines.kl_vae("VQModel"), (3, 8, 12)),
    "flux2": (pipelines.flux2_vae, (16, 4, 6)),
    "qwen": (lambda: pipelines.qwen_vae(4), (4, 8, 12)),
    "wan": (lambda: diffusers.AutoencoderKLWan(**WAN), (16, 8, 12)),
}


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_round_trip_is_the_models_own(kind, tmp_path):
    build, shape = KINDS[kind]
    (module := build().eval()).save_pretrained(tmp_path)
    vae, pixels = Autoencoder(str(tmp_path), "key"), torch.rand(2, 3, 16, 24) * 2 - 1
    mean, deviation = vae.encode(pixels, CPU).unbind(1)
    assert mean.shape[1:] == shape and len(vae.scale) == len(vae.shift) == shape[0]
    assert vae.reduction == 16 // shape[1] and deviation.any() == (kind in ("flux2", "qwen", "wan"))
    encoded = module.encode(pixels[:, :, None] if kind in ("qwen", "wan") else pixels)[0]
    expected = module.decode(encoded if torch.is_tensor(encoded) else encoded.mean)[0]
    torch.testing.assert_close(vae.decode(mean), expected.view_as(pixels), atol=1e-5, rtol=0)


@torch.no_grad()
def test_one_with_its_own_range_of_pixels_and_one_size(tmp_path):
    sizes = {"encoder_hidden_size": 64, "encoder_num_hidden_layers": 1, "encoder_input_size": 28}
    sizes |= {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "patch_size": 4}
    (module := diffusers.AutoencoderRAE(**sizes, scaling_factor=3).eval()).save_pretrained(tmp_path)
    vae, levels = Autoencoder(str(tmp_path), "key"), torch.rand(2, 3, 8, 8)
    assert (vae.only_side, vae.reduction, set(vae.scale)) == (8, 4, {1})
    found = vae.decode(vae.encode(levels * 2 - 1, CPU)[:, 0])
    torch.testing.assert_close((found + 1) / 2, module(levels).sample)


def test_a_dit_trains_on_one_and_samples(cli):
    KINDS["dc"][0]().save_pretrained("vae")
    run = cli.train("dit", "vae.pretrained=vae", "data.train=null", steps=1)
    (picture,) = steadytrain.load(run.dir).sample(classes=["3"])["3"]
    assert (picture.size, picture.mode) == ((8, 8), "RGB")


def test_other_models_are_refused(tmp_path, pipeline):
    with pytest.raises(steadytrain.InputError, match="not an autoencoder"):
        Autoencoder(str(pipeline("flux") / "transformer"), "key")
    sizes = {"channel_multiples": [1], "downsampling_ratios": [2], "decoder_channels": 4}
    diffusers.AutoencoderOobleck(4, decoder_input_channels=2, **sizes).save_pretrained(tmp_path)
    with pytest.raises(steadytrain.InputError, match="Set key to an image autoencoder"):
        Autoencoder(str(tmp_path), "key")
