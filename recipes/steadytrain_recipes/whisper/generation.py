"""From the encoder's output to a language and to tokens."""

from typing import Any

import torch
from torch import Tensor

from steadytrain.pretrained import quiet
from steadytrain_recipes.whisper.checkpoint import Checkpoint, library
from steadytrain_recipes.whisper.config import WhisperDecodingConfig


def language_scores(model: Any, features: Tensor, checkpoint: Checkpoint) -> tuple[Tensor, Tensor]:
    """The probability of each of the checkpoint's languages, and the encoder's output."""
    start = torch.full((len(features), 1), checkpoint.start, device=features.device)
    found = model(input_features=features, decoder_input_ids=start, use_cache=False)
    logits = found.logits[:, 0, list(checkpoint.languages.values())].detach()
    return logits.float().softmax(-1), found.encoder_last_hidden_state


def generate(
    model: Any,
    encoded: Tensor,
    prompts: Tensor,
    checkpoint: Checkpoint,
    config: WhisperDecodingConfig,
    suppressed: dict[str, list[int]],
) -> list[list[int]]:
    """Each row's text tokens, as from Whisper's own `generate` on one window without times."""
    transformers, room = library(), checkpoint.positions - prompts.shape[1]
    settings = transformers.GenerationConfig(
        num_beams=config.beam or 1,
        do_sample=False,
        use_cache=True,
        max_new_tokens=min(config.max_tokens or room, room),
        decoder_start_token_id=checkpoint.start,
        eos_token_id=checkpoint.end,
        pad_token_id=checkpoint.end,
        **{key: tokens or None for key, tokens in suppressed.items()},
    )
    outputs = transformers.modeling_outputs.BaseModelOutput(encoded)
    with quiet():  # Whisper's own method would run the encoder again
        sequences = transformers.GenerationMixin.generate(
            model, generation_config=settings, encoder_outputs=outputs, decoder_input_ids=prompts
        )
    return [checkpoint.text_tokens(row[prompts.shape[1] :]) for row in sequences.tolist()]
