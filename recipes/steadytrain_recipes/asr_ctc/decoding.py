"""From log-probabilities to words with their frames."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

from pydantic import Field, NonNegativeFloat
from torch import Tensor

from steadytrain import Section
from steadytrain.fields import AbsolutePath, Option
from steadytrain_recipes.asr import BLANK, Tokenizer


class DecodingConfig(Section):
    beam: Annotated[int | None, Option("transcribe", metavar="N")] = Field(None, ge=1, le=10_000)
    """The beam's size. Null: greedy decoding, or 50 with a language model."""
    lm: Annotated[AbsolutePath | None, Option("transcribe", metavar="ARPA")] = None
    """A word-level ARPA language model of order 2 to 6, perhaps gzipped, in any letter case. Only
    its words can be transcribed."""
    lm_weight: Annotated[NonNegativeFloat, Option("transcribe", metavar="W", needs="lm")] = 0.5
    """Multiplies the language model's natural logarithms."""
    word_bonus: Annotated[float, Option("transcribe", metavar="B", needs="lm")] = 0.0
    """Added for each word, when there is a language model."""
    window_seconds: Annotated[
        float | None, Option("transcribe", name="window", metavar="S", limits_memory=True)
    ] = Field(None, ge=1, le=600)
    """Seconds of a long file to transcribe at once. Null: the 98th percentile of the training
    durations, from 2 to 30 seconds, or 30 for a pretrained model."""


class Span(NamedTuple):
    """A word, its first frame, and the frame after its last."""

    text: str
    start: int
    end: int


Search = Callable[[Tensor], list[int]]
"""From (frames, classes) of log-probabilities to a class for each frame."""


def greedy(log_probs: Tensor) -> list[int]:
    return log_probs.argmax(-1).tolist()


def words_of(path: list[int], tokenizer: Tokenizer) -> list[Span]:
    words: list[Span] = []
    is_open, previous = False, BLANK
    for frame, token in enumerate(path):
        label = tokenizer.labels[token]
        is_open = is_open and (token == previous or not label.startswith(" "))
        if text := label.strip():
            if is_open:
                text = words[-1].text + text * (token != previous)
                words[-1] = Span(text, words[-1].start, frame + 1)
            else:
                words.append(Span(text, frame, frame + 1))
            is_open = True
        previous = token
    return words
