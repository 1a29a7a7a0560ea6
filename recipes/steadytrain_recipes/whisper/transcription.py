"""Transcribe a recording by Whisper's rules: times, no speech, and new attempts after a loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadytrain import InputError, Word
from steadytrain.data import Recording
from steadytrain.nn import fast_inference
from steadytrain_recipes.whisper.checkpoint import Checkpoint
from steadytrain_recipes.whisper.generation import Generator, Opening, open_windows
from steadytrain_recipes.whisper.timing import Aligned, align
from steadytrain_recipes.whisper.windows import Cutter, Window

# Whisper's own values.
_TEMPERATURES, _NO_SPEECH, _LIKELY = (0.2, 0.4, 0.6, 0.8, 1.0), 0.6, -1.0

_NO_SPEECH_IF_UNVOICED, _SURE = 0.15, -0.3
_BEAMS, _MOST_WINDOWS = 3, 16
_MOST_CACHED = 2**28  # the keys and values of a batch's windows: a gigabyte in fp32
_LONGEST_WORD = 2.5  # seconds. In a script without spaces, a passage counts as a word
_LEAST_REST = 0.5  # seconds of loud sound after the last time that are worth another pass
_SHORTEST_TRUSTED = 2.0  # seconds. A shorter rest is often only a breath
_SLACK = 0.2  # seconds by which a time may be off


@dataclass
class Transcription:
    model: Any
    checkpoint: Checkpoint
    generate: Generator
    prefixes: Callable[[Opening], Tensor]
    audio: Recording
    is_timed: bool
    """Whether the model is asked for times."""

    def words(self, window_seconds: float | None, beams: int | None) -> list[Word]:
        checkpoint, audio, cutter = self.checkpoint, self.audio, self._cutter
        frames = round(min(window_seconds or np.inf, checkpoint.seconds) / self._period)
        windows = cutter.windows(audio, frames)
        if audio.seconds <= frames * self._period:
            windows = iter(found := list(windows))
            if found and not found[0].has_gaps:  # one utterance is decoded as `eval` does
                whole = cutter.whole(audio.read(0, None, checkpoint.sample_rate))
                windows, self.is_timed, beams = iter([whole]), False, beams or 1
        sizes = self.model.config
        cached = 2 * sizes.decoder_layers * checkpoint.frames * sizes.d_model
        count = min(max(_MOST_CACHED // cached, 1), _MOST_WINDOWS)
        rests, words = list[Window](), list[Word]()
        while batch := rests + list(islice(windows, count - len(rests))):
            with fast_inference():
                decoded = list(self._decode(batch, beams or _BEAMS, len(rests)))
            words += [word for found, _ in decoded for word in found]
            rests = [rest for _, rest in decoded if rest]
        return sorted(words, key=lambda word: word.start)

    @property
    def _cutter(self) -> Cutter:
        return Cutter(self.checkpoint.sample_rate, self.checkpoint.frame_samples)

    @property
    def _period(self) -> float:
        return self.checkpoint.frame_seconds

    @property
    def _slack(self) -> int:
        return round(_SLACK / self._period)

    def _decode(
        self, windows: list[Window], beams: int, rests: int
    ) -> Iterator[tuple[list[Word], Window | None]]:
        """Each window's words, and any rest to decode again. The first `rests` are such rests."""
        model, checkpoint = self.model, self.checkpoint
        features = np.stack([checkpoint.features(window.samples.flatten()) for window in windows])
        inputs = torch.from_numpy(features).to(model.device)
        parts = inputs.split(1 if inputs.is_cpu else len(inputs))  # one fits a CPU's caches
        opened = (open_windows(model, part, checkpoint) for part in parts)
        opening = Opening(*map(torch.cat, zip(*opened, strict=True)))
        if not opening.encoded.isfinite().all():
            raise InputError(
                f"The model's output for {self.audio.name} is not finite. Check its samples."
            )
        prefixes = self.prefixes(opening)
        rows = self._generate(windows, opening.encoded, prefixes, beams=beams)
        for row, (window, tokens) in enumerate(zip(windows, rows, strict=True)):
            encoded, prefix = opening.encoded[row : row + 1], prefixes[row : row + 1]
            is_scrap = row < rests and window.frames * self._period < _SHORTEST_TRUSTED
            least = self._least_likelihood(window, float(opening.no_speech[row]), is_scrap)
            if self.generate.loops(tokens):
                tokens = [] if least else self._without_loop(window, encoded, prefix) or tokens
            elif least and self._likelihood(encoded, prefix, tokens) < least:
                tokens = []
            text, kept, end = self._finished(tokens, window)
            spoken = features[row, :, : 2 * end]
            found = list(align(model, checkpoint, spoken, encoded, prefix[0].tolist(), text, kept))
            words = [word for word in found if word.token < kept]
            if words and len(words) < len(found):  # attention finds the seam better than the times
                end = (words[-1].end + found[len(words)].start) // 2
            rest = window.after_pause_near(end, self._slack) if end < window.frames else None
            yield [self._word(word, window) for word in words], rest

    def _generate(
        self, windows: list[Window], encoded: Tensor, prefixes: Tensor, **search: Any
    ) -> list[list[int]]:
        ends = list(map(self._speech_end, windows)) if self.is_timed else None
        return self.generate(
            self.model, encoded, prefixes, speech_ends=ends, stops_loops=True, **search
        )

    def _speech_end(self, window: Window) -> int:
        """From this frame on, too little sound is left to be words."""
        left = window.is_loud.flip(0).cumsum(0) * self._period
        return int((left >= _LEAST_REST).sum())

    def _least_likelihood(self, window: Window, no_speech: float, is_scrap: bool) -> float | None:
        """What the text of a window needs, if there may be no speech in it."""
        # Whisper's own test passes most noise that varies. Whispered speech has no voice either.
        if no_speech > _NO_SPEECH_IF_UNVOICED and not self._cutter.has_voice(window):
            return _SURE
        return _LIKELY if is_scrap or no_speech > _NO_SPEECH else None

    def _without_loop(self, window: Window, encoded: Tensor, prefix: Tensor) -> list[int]:
        """The first likely text that is sampled at a rising temperature. Empty if there is none."""
        seed = torch.cuda.manual_seed if encoded.is_cuda else torch.default_generator.manual_seed
        for temperature in _TEMPERATURES:
            with torch.random.fork_rng([encoded.device] if encoded.is_cuda else []):
                seed(0)  # a file always gives the same transcript
                (tokens,) = self._generate([window], encoded, prefix, temperature=temperature)
            if (
                not self.generate.loops(tokens)
                and self._likelihood(encoded, prefix, tokens) > _LIKELY
            ):
                return tokens
        return []

    def _likelihood(self, encoded: Tensor, prefix: Tensor, tokens: list[int]) -> float:
        """The mean log probability of the tokens."""
        given = prefix[0].tolist() + [self.checkpoint.no_timestamps] * (not self.is_timed)
        ids = prefix.new_tensor([given + tokens])
        found = self.model(
            encoder_outputs=(encoded,), decoder_input_ids=ids[:, :-1], use_cache=False
        )
        scores = found.logits[0].float().log_softmax(-1).gather(1, ids[0, 1:, None])
        return float(scores[len(given) - 1 :].mean())

    def _finished(self, tokens: list[int], window: Window) -> tuple[list[int], int, int]:
        """The text's tokens, how many of them to keep, and the frames that they all cover.

        Whisper leaves out a sentence that the window cuts, and may end early anywhere.
        """
        checkpoint, times = self.checkpoint, self.checkpoint.times
        text = checkpoint.text_tokens(tokens)
        ends = [
            n for n in range(1, len(tokens)) if tokens[n] in times and tokens[n - 1] not in times
        ]
        if not (self.is_timed and ends and text):
            return text, len(text), window.frames
        closed, end = checkpoint.text_tokens(tokens[: ends[-1]]), times.index(tokens[ends[-1]])
        lacks_only_a_time = len(closed) < len(text) and tokens[-1] == checkpoint.end
        if lacks_only_a_time or end >= self._speech_end(window):
            return text, len(text), window.frames
        # The last segment goes with the rest, which needs its context.
        kept = checkpoint.text_tokens(tokens[: ends[-2]]) if len(ends) > 1 else closed
        return closed, len(kept), end + self._slack

    def _word(self, word: Aligned, window: Window) -> Word:
        first = min(word.start, window.frames - 1)
        numbers = window.numbers[first : max(word.end, first + 1)].numpy()
        if len(numbers) * self._period < _LONGEST_WORD:  # it does not span what was left out
            numbers = max(np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1), key=len)
        times = (int(number) * self._period for number in (numbers[0], numbers[-1] + 1))
        return Word(word.text, *(round(min(time, self.audio.seconds), 3) for time in times))
