"""Describe a Hugging Face CTC checkpoint, and read its tensors."""

import json
from bisect import bisect_left
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from steadytrain import InputError
from steadytrain.pretrained import ModelFiles, build_config, import_quietly, loading
from steadytrain_recipes.asr_ctc.hub_vocabulary import read_vocabulary

FAMILIES = ("wav2vec2", "hubert", "wavlm", "data2vec-audio", "unispeech", "unispeech-sat")
"""Those whose parts we call ourselves. Any other runs whole, behind its own feature extractor."""
KEY = "model.pretrained"
_HEADS = ("lm_head", "ctc_head")


def library() -> Any:
    return import_quietly("transformers", "model=wav2vec2")


def ctc_types() -> list[str]:
    return list(library().models.auto.modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES)


def is_in_families(config: dict[str, Any]) -> bool:
    return config["model_type"] in FAMILIES and not config.get("add_adapter")


def describe(name: str, language: str | None) -> dict[str, Any]:
    """JSON values from which the model can be built again without the checkpoint."""
    files = ModelFiles(KEY, name)
    with loading(KEY, name):
        values = files.config()
        _refuse_others(values)
        config = json.loads(library().AutoConfig.for_model(**values).to_json_string(use_diff=False))
        front_end = files.json("preprocessor_config.json")
        front_end = front_end or files.json("processor_config.json").get("feature_extractor", {})
        described = {
            "config": config,
            "sample_rate": front_end.get("sampling_rate", 16_000),
            "normalizes": front_end.get("do_normalize", True),
            "front_end": front_end,
        }
        described |= read_vocabulary(files, config, language)
        return described if is_in_families(config) else described | _framing(described, name)


def build_base(config: dict[str, Any], dropout: float | None) -> Any:
    """Without a head, and with random weights."""
    _refuse_others(config)
    return library().AutoModel.from_config(build_config(config, dropout), dtype="float32")


def build_whole(config: dict[str, Any], dropout: float | None = None) -> Any:
    _refuse_others(config)
    return library().AutoModelForCTC.from_config(build_config(config, dropout), dtype="float32")


def head_name(model: Any) -> str:
    return next(name for name in _HEADS if hasattr(model, name))


def feature_extractor(described: dict[str, Any]) -> Any:
    settings = dict(described.get("front_end", {}))
    settings.pop("processor_class", None)
    kind = settings.pop("feature_extractor_type", "Wav2Vec2FeatureExtractor")
    if not (kind.endswith("FeatureExtractor") and hasattr(library(), kind)):
        raise InputError(f"transformers has no feature extractor {kind}. Upgrade it.")
    usual = {"sampling_rate": described["sample_rate"], "do_normalize": described["normalizes"]}
    return getattr(library(), kind)(**settings or usual)


def extract(extractor: Any, audio: np.ndarray) -> tuple[np.ndarray, int]:
    """As (steps, values), and how many steps are not padding. A waveform has one value a step."""
    rate = extractor.sampling_rate
    with np.errstate(all="ignore"):  # NaN in the audio is for the guard to report
        found = extractor(
            audio, sampling_rate=rate, return_attention_mask=True, return_tensors="pt"
        )
    features = found[extractor.model_input_names[0]][0].float().numpy()
    return features.reshape(len(features), -1), int(found["attention_mask"].sum())


def output_frames(model: Any, steps: Tensor) -> Tensor:
    names = ("_get_feat_extract_output_lengths", "_get_subsampling_output_length")
    return next(getattr(model, name) for name in names if hasattr(model, name))(steps).long()


def read_tensors(name: str, language: str | None) -> tuple[dict[str, Tensor], Any]:
    """Only those that the checkpoint really holds, and the model that they are named by."""
    files = ModelFiles(KEY, name)
    has_head = bool(files.config().get("vocab_size"))
    model, missing = files.load("AutoModelForCTC", **{} if has_head else {"vocab_size": 1})
    tensors = {key: tensor for key, tensor in model.state_dict().items() if key not in missing}
    if language:
        if not (adapter := files.find(file := f"adapter.{language}.safetensors")):
            raise InputError(f"{name} has no {file}. Fix model.language.")
        with loading(KEY, name):
            tensors |= load_file(adapter)
    return tensors, model


def _refuse_others(config: dict[str, Any]) -> None:
    if (kind := config.get("model_type")) not in ctc_types():
        advice = "recipe=whisper" if kind == "whisper" else f"one of: {', '.join(ctc_types())}"
        raise InputError(f"{KEY} is a model of type {kind}, which has no CTC form. Use {advice}.")


def _framing(described: dict[str, Any], name: str) -> dict[str, int]:
    """In samples: the output's stride, its first frame and the input's step, by trying lengths."""
    if not described["front_end"]:
        raise InputError(
            f"{name} has no preprocessor_config.json. Save its feature extractor there."
        )
    extractor, rate = feature_extractor(described), described["sample_rate"]
    with torch.device("meta"):
        model = build_whole(described["config"] | {"vocab_size": 1})
    noise = np.random.default_rng(0).normal(0, 0.1, 2 * rate).astype(np.float32)

    def frames(samples: int) -> int:
        return int(output_frames(model, torch.tensor([extract(extractor, noise[:samples])[1]])))

    lengths, count = range(rate // 2, len(noise)), frames(rate // 2) + 1
    first, second = (lengths[bisect_left(lengths, n, key=frames)] for n in (count, count + 1))
    stride = second - first
    fewer, more = (extract(extractor, noise[:n])[1] for n in (first, second))
    return {
        "stride": stride,
        "field": first - (count - 1) * stride,
        "step": stride // (more - fewer),
    }
