"""Write a fine-tuned Whisper as transformers reads it, and read it back to compare."""

import json
from pathlib import Path
from typing import Any

import torch

from steadytrain.pretrained import compare_texts, compare_values, merge_lora, quiet, reloading
from steadytrain_recipes.asr import example_speech
from steadytrain_recipes.whisper.checkpoint import Checkpoint, library

_TEXT = "Zażółć, 你好! घर | (2)"


@torch.no_grad()
def save_for_transformers(
    model: Any, checkpoint: Checkpoint, generation: dict[str, Any], dtype: torch.dtype, out: Path
) -> None:
    """`generation` is for generation_config.json."""
    audio = example_speech(checkpoint.sample_rate)[: checkpoint.extractor.n_samples]
    tokens = checkpoint.encode(_TEXT)
    ids = torch.tensor([[checkpoint.start, *tokens][: checkpoint.positions]])
    features = torch.from_numpy(checkpoint.features(audio))[None]
    logits = model.eval()(input_features=features, decoder_input_ids=ids).logits
    merge_lora(model)
    with quiet():
        model.to(dtype).save_pretrained(out)
    model.to_empty(device="meta")  # so that the two are not in memory together
    (out / "generation_config.json").write_text(json.dumps(generation, indent=1) + "\n")
    for name, content in checkpoint.files.items():
        (out / name).write_bytes(content)

    with reloading("transformers"):
        loaded = library().pipeline(
            "automatic-speech-recognition", str(out), device="cpu", dtype="float32"
        )
        inputs = loaded.feature_extractor(
            audio.numpy(), sampling_rate=checkpoint.sample_rate, return_tensors="pt"
        )
        found = loaded.model(input_features=inputs.input_features, decoder_input_ids=ids).logits
        compare_values("the logits", found, logits, dtype)
        text = checkpoint.decode(tokens)
        compare_texts("its tokenizer decodes", [loaded.tokenizer.decode(tokens)], [text])
        encoded = loaded.tokenizer.encode(text, add_special_tokens=False)
        compare_texts("its tokenizer encodes", encoded, tokens)
        loaded.model.generate(inputs.input_features, max_new_tokens=1, num_beams=1)
