"""Find, before training starts, the transcripts that CTC cannot learn from."""

import json
import logging
from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import numpy as np

from steadytrain import InputError
from steadytrain.data import Problem, Problems, SplitName, Utterance, Utterances
from steadytrain.errors import abridge
from steadytrain.nn import ctc_frames_needed
from steadytrain_recipes.asr import Tokenizer
from steadytrain_recipes.asr_ctc.config import AsrConfig
from steadytrain_recipes.asr_ctc.encoders import Encoder

log = logging.getLogger(__name__)

MOST_UNALIGNABLE = 0.1


class Transcripts:
    def __init__(
        self,
        utterances: Utterances,
        split: SplitName,
        tokenizer: Tokenizer,
        encoder: Encoder,
        config: AsrConfig,
        stored_tokens: Mapping[str, Any],
    ) -> None:
        self._key = json.dumps([type(tokenizer).__name__, stored_tokens], sort_keys=True)
        self._utterances, self._split = utterances, split
        self._tokenizer, self._encoder, self._config = tokenizer, encoder, config

    def refuse_or_warn(self) -> None:
        unknown: dict[str, int] = {}
        for index in self._utterances.cached(f"unknown {self._key}", self._first_unknown)["rows"]:
            missing = self._tokenizer.encode(self._utterances[index].text)[1]
            unknown |= {part: index for part in missing if part not in unknown}
        if unknown:
            places = (f"{part!r} ({self._utterances[i].source})" for part, i in unknown.items())
            log.warning(
                "The %s text has tokens that the model lacks. They count as errors, and are left "
                "out of the loss: %s%s",
                self._split,
                abridge(places, 3),
                ". See the text.* and tokenizer.* keys." * (self._split == "train"),
            )
        if not (unalignable := self._unalignable()):
            return
        named = ", ".join(f"{u.id} ({u.source}: {why})" for u, why in self._each(unalignable[:5]))
        found = f"{self._count(unalignable)}: {named}{' ...' * (len(unalignable) > 5)}."
        if advice := self._refusal(unalignable):
            raise InputError(f"{found} {advice}")
        if self._config.stability.zero_infinity:
            log.warning("%s stability.zero_infinity leaves them out of the loss.", found)
        else:
            log.warning("%s Their loss is infinite, unless stability.zero_infinity=true.", found)

    def list_into(self, problems: Problems) -> None:
        for index, missing in self._unknown():
            message = f"the tokenizer lacks {abridge(map(repr, dict.fromkeys(missing)))}."
            problems.add(Problem(self._utterances[index].source, "unknown_tokens", message))
        unalignable = self._unalignable()
        for utterance, why in self._each(unalignable):
            message = f"{utterance.id} is too short for its text: {why}."
            problems.add(Problem(utterance.source, "unalignable", message))
        if advice := self._refusal(unalignable):
            problems.add(Problem("", "refused", f"{self._count(unalignable)}. {advice}", True))

    def _unknown(self) -> Iterator[tuple[int, list[str]]]:
        utterances, by_words = self._utterances, self._tokenizer.by_words
        parts = utterances.words() if by_words else utterances.characters()
        lacking = {part for part in parts if self._tokenizer.encode(part)[1]}
        for index, text in enumerate(utterances.texts() if lacking else ()):
            if not lacking.isdisjoint(text.split() if by_words else text):
                yield index, self._tokenizer.encode(text)[1]

    def _first_unknown(self) -> dict[str, np.ndarray]:
        """The first utterance with each token that the model lacks."""
        firsts: dict[str, int] = {}
        for index, missing in self._unknown():
            firsts |= {part: index for part in missing if part not in firsts}
        return {"rows": np.unique(np.fromiter(firsts.values(), int))}

    def _unalignable(self) -> list[tuple[int, int, int]]:
        """The index of each, its frames, and those that it needs."""
        rate = self._config.features.sample_rate
        frames = hash(tuple(self._encoder.frames(np.arange(rate)).tolist()))  # they then repeat
        found = self._utterances.cached(
            f"unalignable {self._key} {rate} {frames}",
            lambda: {"rows": np.array(self._find_unalignable(), int).ravel()},
        )
        return list(map(tuple, found["rows"].reshape(-1, 3).tolist()))

    def _find_unalignable(self) -> list[tuple[int, int, int]]:
        utterances, config = self._utterances, self._config
        samples = np.round(utterances.seconds * config.features.sample_rate).astype(int)
        frames = self._encoder.frames(samples)
        doubtful = frames < utterances.most_ctc_frames()
        rows = zip(
            np.flatnonzero(doubtful).tolist(), compress(utterances.texts(), doubtful), strict=True
        )
        needs = ((i, ctc_frames_needed(self._tokenizer.encode(text)[0])) for i, text in rows)
        return [(index, frames[index], needed) for index, needed in needs if frames[index] < needed]

    def _each(self, unalignable: list[tuple[int, int, int]]) -> Iterator[tuple[Utterance, str]]:
        for index, frames, needed in unalignable:
            yield self._utterances[index], f"{frames} frames, needs {needed}"

    def _count(self, unalignable: list[tuple[int, int, int]]) -> str:
        count = f"{len(unalignable)} of {len(self._utterances)} {self._split} utterances"
        return f"{count} are unalignable, with fewer frames than CTC needs"

    def _refusal(self, unalignable: list[tuple[int, int, int]]) -> str | None:
        if self._split != "train" or len(unalignable) <= MOST_UNALIGNABLE * len(self._utterances):
            return None
        return (
            f"That is over {MOST_UNALIGNABLE:.0%}. Use {self._encoder.more_frames}larger tokens "
            "(tokenizer.kind=sentencepiece or word), or fix the transcripts."
        )
