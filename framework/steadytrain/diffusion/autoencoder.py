"""Any image autoencoder of diffusers, between pixels and latents."""

import hashlib
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from steadytrain._util.seeding import random_state_kept, seed_torch
from steadytrain.errors import InputError, shortened
from steadytrain.pretrained import import_quietly, loading
from steadytrain.pretrained.model_files import check_unused

_PIXELS_AT_ONCE = 4 * 256 * 256
_PROBED_SIDE = 64
TILE, TILE_STRIDE = 512, 448  # in pixels. A decoder for video needs about twice the memory
_IMAGENET = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]
# Most take pixels from -1 to 1. These take them from 0 to 1, less a mean and over a deviation.
_PIXEL_LEVELS = {
    "AutoencoderRAE": [[0.0], [1.0]],
    **{f"AutoencoderKL{name}": _IMAGENET for name in ("MiniMaxH3", "MiniMaxH3Image", "PH3Image")},
}


class Autoencoder:
    """Always in fp32, since many overflow in fp16. Its latents are (channels, height, width).

    `name` is the folder or hub name of one, or of a pipeline that has one; `key` is the config key
    that gave it. A model should see `(latent - shift) * scale`, with a value for each channel.
    """

    def __init__(self, name: str, key: str) -> None:
        self.name, self.module = name, _load(name, key)
        config = self.module.config
        kind, inputs = type(self.module).__name__, config.get("in_channels") or 3
        self._has_alpha, self._has_frames = inputs == 4, False
        self.channels: int = config.get("input_channels") or min(inputs, 3)
        self.only_side: int | None = getattr(self.module, "decoder_image_size", None)
        """Of the square images that it takes, if it takes no others."""
        self._levels = _PIXEL_LEVELS.get(kind)
        # Flux2's normalises each 2 x 2 patch of its latents, so here a patch is one position.
        self._patch = config["patch_size"][0] if hasattr(self.module, "bn") else 1
        self._device: torch.device | None = None
        self._is_staying, self.reduction = False, 1
        latent_channels, self.reduction = self._latent_shape(key)
        self.scale, self.shift = _statistics(self.module, latent_channels)
        self.fingerprint = _fingerprint(self.module)

    def encode(self, pixels: Tensor, device: torch.device) -> Tensor:
        """(images, 2, channels, height, width): the mean and deviation of each, unscaled."""
        return self._in_parts(self._moments, pixels, pixels[0, 0].numel(), device)

    def decode(self, latents: Tensor) -> Tensor:
        pixels = latents[0, 0].numel() * self.reduction**2
        return self._in_parts(self._pixels, latents, pixels, latents.device)

    @contextmanager
    def staying(self) -> Iterator[None]:
        """It stays on the device of its work until the end. Then training needs the memory."""
        was_staying, self._is_staying = self._is_staying, True
        try:
            yield
        finally:
            self._is_staying = was_staying
            if self._device and not was_staying:
                self._device = None
                self.module.cpu()

    @contextmanager
    def for_pipeline(self, device: torch.device) -> Iterator[Any]:
        """The module on the device. Its `decode` runs in fp32, also under autocast."""
        with self.staying():
            self._move(device)
            vars(self.module)["decode"] = partial(
                _in_fp32, partial(self._decode, self.module.decode)
            )
            try:
                yield self.module
            finally:
                del vars(self.module)["decode"]

    def _moments(self, pixels: Tensor) -> Tensor:
        if self._levels:
            mean, deviation = pixels.new_tensor(self._levels)[..., None, None]
            pixels = ((pixels + 1) / 2 - mean) / deviation
        if self._has_alpha:
            pixels = torch.cat([pixels, torch.ones_like(pixels[:, :1])], 1)
        output = self.module.encode(pixels.unsqueeze(2) if self._has_frames else pixels)
        first = output[0]  # a distribution, unless the encoder is deterministic
        mode = first if isinstance(first, Tensor) else first.mode()
        pair = mode, first.std if hasattr(first, "logvar") else torch.zeros_like(mode)
        flat = (part.squeeze(2) if self._has_frames else part for part in pair)
        return torch.stack([pixel_unshuffle(part, self._patch) for part in flat], 1)

    def _pixels(self, latents: Tensor) -> Tensor:
        latents = pixel_shuffle(latents, self._patch)
        with random_state_kept(latents.device):
            seed_torch(0, latents.device)  # some decoders are diffusion models themselves
            latents = latents.unsqueeze(2) if self._has_frames else latents
            output = self._decode(self.module.decode, latents)[0]
        pixels = (output[:, :, 0] if self._has_frames else output)[:, : self.channels]
        if self._levels:
            mean, deviation = pixels.new_tensor(self._levels)[..., None, None]
            pixels = (pixels * deviation + mean) * 2 - 1
        return pixels

    def _decode(self, decode: Callable[..., Any], latents: Tensor, **options: Any) -> Any:
        """A large image is decoded in tiles, whose memory does not grow with it."""
        module, side = self.module, max(latents.shape[-2:]) * self.reduction // self._patch
        if side <= TILE * (1 if self._has_frames else 2) or not hasattr(module, "use_tiling"):
            return decode(latents, **options)
        sizes = {"min_height": TILE, "min_width": TILE}
        sizes |= {"stride_height": TILE_STRIDE, "stride_width": TILE_STRIDE}
        takes = inspect.signature(module.enable_tiling).parameters
        module.enable_tiling(
            **{n: v for k, v in sizes.items() if (n := f"tile_sample_{k}") in takes}
        )
        try:
            return decode(latents, **options)
        finally:
            module.disable_tiling()  # encoding stays exact

    def _latent_shape(self, key: str) -> tuple[int, int]:
        """The channels, and how many pixels lie along the side of one position.

        The classes share no config keys for these, so an image is sent through.
        """
        config, kind = self.module.config, type(self.module).__name__
        if kind == "AutoencoderKL":
            return config.latent_channels, 2 ** (len(config.block_out_channels) - 1)
        side, faults = self.only_side or _PROBED_SIDE, []
        pixels = torch.zeros(1, self.channels, side, side)
        for has_frames in (False, True):  # to a video model, an image is one frame
            self._has_frames = has_frames
            try:
                latents = _in_fp32(self._moments, pixels)[:, 0]
                shape = _in_fp32(self._pixels, latents).shape
            except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
                faults.append(f"fails on one image ({shortened(error)})")
                continue
            if shape == pixels.shape:
                return latents.shape[1], side // latents.shape[-1]
            faults.append(f"turns an image of {list(pixels.shape)} into {list(shape)}")
        is_for_video = any(weight.ndim == 5 for weight in self.module.parameters())
        raise InputError(
            f"{self.name}, an {kind}, {faults[is_for_video]}. Set {key} to an image autoencoder."
        )

    def _in_parts(
        self, work: Callable[[Tensor], Tensor], inputs: Tensor, pixels: int, device: torch.device
    ) -> Tensor:
        parts = inputs.split(max(_PIXELS_AT_ONCE // pixels, 1))
        with self.staying():
            self._move(device)
            return torch.cat([_in_fp32(work, part.to(device)) for part in parts]).cpu()

    def _move(self, device: torch.device) -> None:
        if self._device != device:
            self._device = device
            self.module.to(device)


def _in_fp32(work: Callable[..., Any], tensor: Tensor, **options: Any) -> Any:
    with torch.no_grad(), torch.autocast(tensor.device.type, enabled=False):
        return work(tensor.float(), **options)


def _load(name: str, key: str) -> Any:
    diffusers = import_quietly("diffusers", key)
    with loading(key, name):
        read = diffusers.AutoencoderKL.load_config  # every model's is the same
        try:
            subfolder, config = None, read(name)
        except OSError as error:
            try:
                subfolder, config = "vae", read(name, subfolder="vae")
            except OSError:
                raise error from None
        kind: Any = getattr(diffusers, str(config.get("_class_name")), None)
        if not all(hasattr(kind, method) for method in ("encode", "decode", "from_pretrained")):
            raise InputError(f"{name} is not an autoencoder of diffusers. Fix {key}.")
        module, found = kind.from_pretrained(
            name, subfolder=subfolder, use_safetensors=True, output_loading_info=True
        )
    if missing := found["missing_keys"]:
        raise InputError(f"{name} lacks weights such as {min(missing)}. Fix {key}.")
    check_unused(found["unexpected_keys"], module, name, key)
    return module.eval().requires_grad_(False)


def _statistics(module: Any, channels: int) -> tuple[list[float], list[float]]:
    """The scale and the shift of each channel."""
    config = module.config
    if hasattr(module, "bn"):
        scale = (module.bn.running_var + config.batch_norm_eps).rsqrt()
        return scale.tolist(), module.bn.running_mean.tolist()
    if type(module).__name__ == "AutoencoderRAE":  # it normalises its latents itself
        config = {}
    factor, shift = config.get("scaling_factor") or 1.0, config.get("shift_factor") or 0.0
    deviations = config.get("latents_std") or [1.0] * channels
    means = config.get("latents_mean") or [shift] * channels
    return [factor / deviation for deviation in deviations], list(means)


def _fingerprint(module: Any) -> str:
    """Of the weights, and of the settings that change a result without changing them."""
    settings = [module.config.get("act_fn"), module.config.get("norm_num_groups")]
    digest = hashlib.blake2b(json.dumps(settings).encode(), digest_size=16)
    for _, tensor in sorted(module.state_dict().items()):
        digest.update(tensor.contiguous().numpy())
    return digest.hexdigest()
