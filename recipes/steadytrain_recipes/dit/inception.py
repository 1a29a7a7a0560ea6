"""Inception v3, on whose features the FID, precision and recall are defined."""

from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import interpolate

from steadytrain.errors import import_extra
from steadytrain.pretrained import loading

_KEY, _FILE, _SIDE = "frechet.inception", "model.safetensors", 299
_TENSORFLOW_CLASSES = 1008


class Inception(nn.Module):
    """It takes images from -1 to 1. The weights are TensorFlow's of 2015, or torchvision's."""

    def __init__(self, name: str) -> None:
        super().__init__()
        hub, models, original = (
            import_extra(module, "frechet", _KEY)
            for module in (
                "huggingface_hub",
                "torchvision.models",
                "torch_fidelity.feature_extractor_inceptionv3",
            )
        )
        with loading(_KEY, name), torch.random.fork_rng(devices=[]):
            file = Path(name, _FILE) if Path(name).is_dir() else hub.hf_hub_download(name, _FILE)
            weights = load_file(file)
            self._is_original = len(weights.get("fc.bias", ())) == _TENSORFLOW_CLASSES
            if self._is_original:  # its constructor would download and unpickle them
                with mock.patch.object(original, "load_state_dict_from_url", return_value=weights):
                    self.model = original.FeatureExtractorInceptionV3("inception", ["2048"])
            else:
                self.model = models.Inception3(aux_logits=False, init_weights=False)
                self.model.load_state_dict({k: v for k, v in weights.items() if "Aux" not in k})
                self.model.fc = nn.Identity()

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.expand(-1, 3, -1, -1)
        if self._is_original:  # it resizes as TensorFlow did, on which published figures depend
            return self.model(((pixels + 1) * 127.5).round().byte())[0]
        resized = interpolate(pixels, (_SIDE, _SIDE), mode="bilinear", antialias=True)
        return self.model(resized.contiguous(memory_format=torch.channels_last))
