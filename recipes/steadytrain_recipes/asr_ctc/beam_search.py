"""CTC beam search by Flashlight, with an ARPA language model by KenLM."""

import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steadytrain import InputError
from steadytrain.data import numbered_lines
from steadytrain.errors import abridge, import_extra
from steadytrain_recipes.asr import BLANK, Tokenizer
from steadytrain_recipes.asr_ctc.decoding import DecodingConfig

log = logging.getLogger(__name__)

_BEAM_WITH_LM, _TOKENS_A_FRAME, _SCORE_RANGE = 50, 100, 50.0
_NEVER = -1e4
_MARKS = ("<s>", "</s>", "<unk>", "<UNK>")


class BeamSearch:
    def __init__(self, config: DecodingConfig, tokenizer: Tokenizer) -> None:
        self._library = library = _import("decoder")
        self._has_lexicon = config.lm is not None
        self._space = tokenizer.labels.index(" ") if tokenizer.spells_spaces else None
        options = {
            "beam_size": config.beam or _BEAM_WITH_LM,
            "beam_size_token": min(tokenizer.classes, _TOKENS_A_FRAME),
            "beam_threshold": _SCORE_RANGE,
            "lm_weight": config.lm_weight * math.log(10),  # ARPA files are in base 10
            "sil_score": 0.0,
            "log_add": True,
            "criterion_type": library.CriterionType.CTC,
        }
        if config.lm is None:
            self._lm = library.ZeroLM()
            free = library.LexiconFreeDecoderOptions(**options)
            self._decoder = library.LexiconFreeDecoder(free, self._lm, BLANK, BLANK, [])
            return
        spellings = _spellings(config.lm, tokenizer)
        self._lm = _language_model(config.lm, [*spellings, "<unk>"])
        between = BLANK if self._space is None else self._space
        self._trie = self._lexicon(list(spellings.values()), tokenizer.classes, between)
        bound = library.LexiconDecoderOptions(
            word_score=config.word_bonus, unk_score=-math.inf, **options
        )
        self._decoder = library.LexiconDecoder(
            bound, self._trie, self._lm, between, BLANK, len(spellings), [], False
        )

    def __call__(self, log_probs: Tensor) -> list[int]:
        scores = log_probs.float().cpu()
        if self._has_lexicon:
            scores = self._one_frame_each(scores) if self._space is None else self._closed(scores)
        scores = scores.clamp(min=_NEVER).contiguous()
        found = self._decoder.decode(scores.data_ptr(), *scores.shape)
        return max(found, key=lambda result: result.score).tokens[1 : len(log_probs) + 1]

    def _lexicon(self, spellings: list[list[int]], classes: int, between: int) -> Any:
        trie, start = self._library.Trie(classes, between), self._lm.start(False)
        ending = [] if self._space is None else [self._space]
        for word, tokens in enumerate(spellings):
            trie.insert(tokens + ending, word, self._lm.score(start, word)[1])
        trie.smear(self._library.SmearingMode.MAX)
        return trie

    def _closed(self, scores: Tensor) -> Tensor:
        """A word counts once its space has come, so the last one is given a frame with that."""
        last = torch.full_like(scores[:1], _NEVER)
        last[0, self._space] = 0
        return torch.cat([scores, last])

    @staticmethod
    def _one_frame_each(scores: Tensor) -> Tensor:
        """Flashlight lets no word's last token last a second frame, so that becomes a blank."""
        best, scores = scores.argmax(-1), scores.clone()
        held = ((best[1:] == best[:-1]) & (best[1:] != BLANK)).nonzero()[:, 0] + 1
        scores[held, BLANK] = scores[held, BLANK].logaddexp(scores[held, best[held]])
        scores[held, best[held]] = _NEVER
        return scores


def _import(module: str) -> Any:
    return import_extra(f"flashlight.lib.text.{module}", "beam", "Beam search")


def _spellings(arpa: Path, tokenizer: Tokenizer) -> dict[str, list[int]]:
    """In the tokens' own letter case, whichever the language model has."""
    found, lacking = {}, []
    for word in _unigrams(arpa):
        attempts = map(tokenizer.encode, (word, word.lower(), word.upper()))
        if tokens := next((tokens for tokens, missing in attempts if not missing), None):
            found[word] = tokens
        else:
            lacking.append(word)
    if not found:
        raise InputError(
            f"The model's tokens spell no word of {arpa}, such as {abridge(lacking, 3)}. Use a "
            "language model of the words that it was trained on."
        )
    if lacking:
        log.warning("The tokens cannot spell these words of %s: %s", arpa, abridge(lacking))
    return found


def _unigrams(arpa: Path) -> Iterator[str]:
    lines = numbered_lines(arpa)
    if not any(line.strip() == "\\1-grams:" for _, line in lines):
        raise InputError(f"{arpa} has no \\1-grams: section. Set decoding.lm to an ARPA text file.")
    for number, line in lines:
        if line.startswith("\\"):
            return
        if len(fields := line.split()) < 2:
            raise InputError(f"{arpa}:{number}: write a log-probability, a tab and a word.")
        if fields[1] not in _MARKS:
            yield fields[1]


def _language_model(arpa: Path, words: list[str]) -> Any:
    kenlm, dictionary = _import("decoder.kenlm").KenLM, _import("dictionary").Dictionary()
    for word in words:
        dictionary.add_entry(word)
    with tempfile.TemporaryDirectory() as scratch:
        # KenLM reads only plain UTF-8 that starts at its header and has its tabs in place.
        with (clean := Path(scratch, "lm.arpa")).open("w", encoding="utf-8") as file:
            file.writelines(_tidied(arpa))
        try:
            return kenlm(str(clean), dictionary)
        except (RuntimeError, ValueError) as error:
            reason = str(error).strip().splitlines()[-1].replace(str(clean), str(arpa))
            raise InputError(f"KenLM cannot read {arpa}: {reason}") from None


def _tidied(arpa: Path) -> Iterator[str]:
    order, has_begun = 0, False
    for _, line in numbered_lines(arpa):
        fields = line.split()
        has_begun |= fields == ["\\data\\"]
        if has_begun and line.startswith("\\"):
            with suppress(ValueError):
                order = int(line[1:].partition("-")[0])
            yield f"\n{fields[0]}\n"
        elif order:
            gram = " ".join(fields[1 : order + 1])
            yield "\t".join([fields[0], gram, *fields[order + 1 :]]) + "\n"
        elif has_begun:
            yield " ".join(fields) + "\n"
