"""What all pretrained encoders have in common: their vocabulary, LoRA and loading."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import PositiveFloat
from torch import nn

from steadytrain import InputError, Pretrained, Stability
from steadytrain.fields import FolderOrHubName, Names, Option, Share
from steadytrain.pretrained import LoraConfig, linear_layers
from steadytrain_recipes.asr_ctc import hub
from steadytrain_recipes.asr_ctc.encoders import Encoder, EncoderConfig
from steadytrain_recipes.asr_ctc.text_style import case_of

_QUERY_AND_VALUE = (["q_proj", "v_proj"], ["linear_q", "linear_v"], ["query_proj", "value_proj"])


class HubModelConfig(LoraConfig, EncoderConfig):
    pretrained: FolderOrHubName = "facebook/wav2vec2-base-960h"
    """The hub name or folder of any model that has a CTC form in transformers."""
    language: Annotated[str | None, Option("transcribe", metavar="CODE")] = None
    """For MMS: the language adapter to start from, such as `pol`."""
    adapter_only: bool = True
    """With `language`, train only that adapter and the head."""
    head: Literal["auto", "own", "new"] = "auto"
    """`own` keeps the checkpoint's vocabulary and head, and `new` learns tokens from your text.
    `auto` is `own` if the checkpoint has a vocabulary and no `tokenizer.*` key asks for another."""
    freeze_feature_extractor: bool = True
    """Leave the convolutions on the waveform as they are."""
    dropout: Share | None = None
    """One dropout rate that replaces all of the checkpoint's. Null: keep them."""
    lora_alpha: PositiveFloat | None = 16.0
    """An adapter's output is scaled by alpha over the rank. The head trains too."""
    lora_modules: Names = _QUERY_AND_VALUE[0]
    """The linear layers that get adapters. The default also finds `linear_q` and `linear_v`."""


class HubEncoder(Encoder):
    window_seconds = 30.0
    field: int
    """The samples that give a first frame."""

    def __init__(self, config: HubModelConfig, described: dict[str, Any], hop: int) -> None:
        self.config, self.described, self.hop = config, described, hop

    @abstractmethod
    def module(self, classes: int, stability: Stability) -> nn.Module: ...

    @abstractmethod
    def own_name(self, name: str, original: Any) -> str:
        """In `module`, of a tensor of transformers' model other than the head's."""

    def frames(self, samples: Any) -> Any:
        return (samples > self.field) * (samples - self.field) // self.stride + 1

    def build(self, classes: int, stability: Stability) -> nn.Module:
        model, config = self.module(classes, stability), self.config
        if config.lora_rank:
            config.add_adapters(model, self._layers_to_adapt(model))
        is_partial = config.lora_rank or (config.language and config.adapter_only)
        for name, parameter in model.named_parameters():
            parts = set(name.split("."))
            if "feature_extractor" in parts and ".lora_" not in name:
                parameter.requires_grad_(not config.freeze_feature_extractor)
            elif is_partial and ".lora_" not in name:
                is_adapter = bool(config.language) and "adapter_layer" in parts
                parameter.requires_grad_(is_adapter or name.startswith(("output.", "masked_spec")))
        return model.train()

    def own_tokens(self, kind: str) -> dict[str, Any] | None:
        head, labels = self.config.head, self.described["labels"]
        if head != "new" and kind == "auto" and (fault := self.described.get("fault")):
            raise InputError(
                f"{self.config.pretrained} {fault}. To train another head, set model.head=new."
            )
        if head == "own" and not labels:
            raise InputError(f"{self.config.pretrained} has no vocab.json. Set model.head=new.")
        if head == "own" and kind != "auto":
            raise InputError("The tokenizer.* keys ask for another head. Set model.head=new.")
        if head == "new" or kind != "auto" or not labels:
            return None
        case = case_of(labels)
        if subwords := self.described.get("subwords"):
            sizes = {"size": len(labels), "blank": labels.index("")}
            return {"kind": "subwords", "json": subwords, **sizes, "case": case}
        return {"kind": "char", "tokens": list(filter(None, labels)), "case": case}

    def pretrained(self, keeps_head: bool) -> Pretrained:
        found, original = hub.read_tensors(self.config.pretrained, self.config.language)
        head, tensors = hub.head_name(original), {}
        for name, tensor in found.items():
            if not name.startswith(f"{head}."):
                tensors[self.own_name(name, original)] = tensor
            elif keeps_head:  # some heads are convolutions of width 1
                tensors[name.replace(head, "output")] = tensor.flatten(min(tensor.ndim - 1, 1))
            else:
                tensors[name] = tensor
        labels = dict.fromkeys(["output.weight", "output.bias"], self.described["labels"])
        return Pretrained(self.config.pretrained, tensors, labels)

    def _layers_to_adapt(self, model: nn.Module) -> list[str]:
        names = self.config.lora_modules
        is_wavlm = self.described["config"]["model_type"] == "wavlm"
        if is_wavlm and any(name.endswith("_proj") for name in names):
            raise InputError(
                "WavLM's attention passes adapters by. Set "
                "'model.lora_modules=[intermediate_dense,output_dense]'."
            )
        if names == _QUERY_AND_VALUE[0]:
            ends = {name.rpartition(".")[2] for name, _ in model.named_modules()}
            names = next((pair for pair in _QUERY_AND_VALUE if ends.issuperset(pair)), names)
        return linear_layers(model, names, "model.lora_modules")
