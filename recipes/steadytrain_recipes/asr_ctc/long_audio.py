"""Transcribe audio of any length in bounded memory, in overlapping windows joined at blanks."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from steadytrain_recipes.asr import BLANK, Tokenizer
from steadytrain_recipes.asr_ctc.decoding import Span, greedy, words_of

_LONGEST_UNSPLIT = 1.5  # windows
_OVERLAP_SHARE = 0.4
_SEARCHED_FRAMES = 3000


def stitched(
    forward: Callable[[int, int | None], Tensor], total: int, window: int
) -> Iterator[Tensor]:
    """`forward(start, count)` gives those frames' log-probabilities. No count means the rest."""
    if total <= _LONGEST_UNSPLIT * window:
        yield forward(0, None)
        return
    hops = math.ceil((total - window) / (window * (1 - _OVERLAP_SHARE)))
    starts = [(total - window) * number // hops for number in range(hops + 1)]
    current, done = forward(0, window), 0
    for start, following in pairwise(starts):
        ahead = forward(following, None if following == starts[-1] else window)
        first = max(following, done)
        seam = first + _seam(current[first - start :], ahead[first - following :])
        yield current[done - start : seam - start]
        current, done = ahead, seam
    yield current[done - starts[-1] :]


def passages(parts: Iterable[Tensor], tokenizer: Tokenizer) -> Iterator[tuple[int, Tensor]]:
    """The same frames, cut between words into lengths to search, each with its first frame."""
    first, waiting = 0, []
    for part in parts:
        waiting.append(part)
        if sum(map(len, waiting)) > _SEARCHED_FRAMES:
            frames = torch.cat(waiting)
            cut = _widest_gap(words_of(greedy(frames), tokenizer), len(frames))
            yield first, frames[:cut]
            first, waiting = first + cut, [frames[cut:]]
    if len(rest := torch.cat(waiting)):
        yield first, rest


def _seam(ending: Tensor, beginning: Tensor) -> int:
    """A frame where both predict blanks: two windows may put one token at different frames."""
    size = min(len(ending), len(beginning))
    if size < 3:
        return 0
    blank = ending[:size, BLANK].exp() * beginning[:size, BLANK].exp()
    doubt = 1 - functional.avg_pool1d(blank[None], 5, 1, 2)[0]
    off_centre = torch.linspace(-1, 1, size).square()  # a window is least accurate at its edges
    return int((doubt + off_centre / 2).argmin())


def _widest_gap(words: list[Span], frames: int) -> int:
    gaps = [(b.start - a.end, a.end) for a, b in pairwise([*words, Span("", frames, frames)])]
    width, start = max((gap for gap in gaps if gap[1] >= frames // 2), default=(0, frames))
    return start + width // 2
