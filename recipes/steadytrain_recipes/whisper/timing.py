"""Find when each word is said, from the decoder's attention to the audio."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from steadytrain_recipes.whisper.checkpoint import Checkpoint

_PAUSE_SECONDS = 0.3
_MEDIAN_WIDTH, _TOKENS_OF_A_WORD = 7, 8
_QUIET_BELOW_PEAK = 0.875  # 35 dB, in the unit of Whisper's features


class Aligned(NamedTuple):
    """A word, its first frame, the frame after its last, and the place of its first token."""

    text: str
    start: int
    end: int
    token: int


def align(
    model: Any,
    checkpoint: Checkpoint,
    features: np.ndarray,
    encoded: Tensor,
    prefix: list[int],
    tokens: list[int],
    split_at: int,
) -> Iterator[Aligned]:
    """`features` are one window's (mel bins, steps), without the padding.

    A word starts at token `split_at`, even if no space is there.
    """
    if not tokens:
        return
    frames, prompt = max(features.shape[1] // 2, 1), [*prefix, checkpoint.no_timestamps]
    period = checkpoint.frame_seconds
    attention = _cross_attention(model, checkpoint, encoded, [*prompt, *tokens], frames)
    starts = _first_frames(_sharpened(attention[:, len(prompt) - 1 :]).cpu().numpy())
    loudness = features.max(0).reshape(frames, -1).max(1)
    loud = np.flatnonzero(loudness > loudness.max() - _QUIET_BELOW_PEAK)
    breaks = [
        n
        for n, token in enumerate(tokens)
        if n in (0, split_at) or checkpoint.decode([token])[:1].isspace()
    ]
    for first, following in pairwise([*breaks, len(tokens)]):
        start, end = starts[first], starts[following]
        if len(inside := loud[(loud >= start) & (loud < end)]):  # without the pauses around it
            if following - first <= _TOKENS_OF_A_WORD:  # in Chinese, this is a whole passage
                pauses = np.flatnonzero(np.diff(inside) * period > _PAUSE_SECONDS) + 1
                inside = max(np.split(inside, pauses), key=len)
            start, end = inside[0], inside[-1] + 1
        for text in checkpoint.decode(tokens[first:following]).split():
            yield Aligned(text, int(start), int(end), first)


def _cross_attention(
    model: Any, checkpoint: Checkpoint, encoded: Tensor, tokens: list[int], frames: int
) -> Tensor:
    """Of the heads that follow the audio, as (heads, tokens, frames). Fused kernels give none."""
    layers, count = model.model.decoder.layers, model.config.decoder_attention_heads
    upper = [
        [layer, head] for layer in range(len(layers) // 2, len(layers)) for head in range(count)
    ]
    stated = checkpoint.generation.get("alignment_heads") or []
    # A distilled model may still list its teacher's.
    heads = stated if stated and all(n < len(layers) and h < count for n, h in stated) else upper
    seen: dict[Any, Tensor] = {}
    with ExitStack() as hooks:
        for layer in {layer for layer, _ in heads}:
            for module in (layers[layer].encoder_attn.q_proj, layers[layer].encoder_attn.k_proj):
                hooks.enter_context(
                    module.register_forward_hook(lambda m, _, y: seen.update({m: y}))
                )
        ids = torch.tensor([tokens], device=encoded.device)
        model.model.decoder(input_ids=ids, encoder_hidden_states=encoded, use_cache=False)
    weights = []
    for layer, head in heads:
        attention = layers[layer].encoder_attn
        q, k = (seen[m][0].chunk(count, -1)[head] for m in (attention.q_proj, attention.k_proj))
        weights.append((q * attention.scaling @ k[:frames].T).float().softmax(-1))
    return torch.stack(weights)


def _sharpened(attention: Tensor) -> Tensor:
    """Standardised over the tokens and smoothed over time, then averaged over the heads."""
    deviation, mean = torch.std_mean(attention, 1, correction=0, keepdim=True)
    scores = ((attention - mean) / deviation).nan_to_num(0, 0, 0)
    padded = functional.pad(scores, (_MEDIAN_WIDTH // 2,) * 2, mode="replicate")
    return torch.stack([head.unfold(1, _MEDIAN_WIDTH, 1).median(2).values for head in padded]).mean(
        0
    )


def _first_frames(scores: np.ndarray) -> np.ndarray:
    """Of each token, on the monotonic path through (tokens, frames) with the highest sum."""
    count, frames = scores.shape
    if count > frames:
        return np.arange(count) * frames // count
    best = np.full(count, -np.inf)
    best[0], advanced = scores[0, 0], np.zeros((frames, count), bool)
    for frame in range(1, frames):
        from_previous = np.concatenate([[-np.inf], best[:-1]])
        advanced[frame] = from_previous > best
        best = np.maximum(best, from_previous) + scores[:, frame]
    starts, token = np.zeros(count, int), count - 1
    for frame in range(frames - 1, 0, -1):
        if advanced[frame, token]:
            starts[token], token = frame, token - 1
    return starts
