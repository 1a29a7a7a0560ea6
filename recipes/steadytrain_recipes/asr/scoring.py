"""Error rates, with their uncertainty."""

import re
from itertools import groupby
from operator import itemgetter
from typing import Annotated, Any, Literal

import jiwer
import numpy as np

from steadytrain import Scores, Section
from steadytrain.fields import FolderOrHubName, Option
from steadytrain_recipes.asr.normalizers import Normalizer, NormalizerName

COUNTS = {"substitutions": "substitute", "deletions": "delete", "insertions": "insert"}
_RESAMPLES = 1000
_CLEAR_OF_CHANCE = 0.9
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Chinese characters, and their punctuation.
_UNSPACED = (
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\uff01-\uff0f\uff1a-\uff1f\uff61-\uff9f\U00020000-\U000323af]"
)


class ScoringConfig(Section):
    normalizer: Annotated[NormalizerName, Option("transcribe", metavar="NAME")] = "simple"
    """Applied to references and hypotheses for scoring, and to nothing else. `simple` removes
    letter case and punctuation."""
    metric: Literal["wer", "cer", "loss"] = "wer"
    """The metric that picks the best checkpoint, stops a run early, and ranks runs."""
    spellings: FolderOrHubName = "openai/whisper-tiny"
    """For `whisper_english`: where to find normalizer.json, if the model has none."""


def score_transcripts(
    records: list[dict[str, Any]], name: str, normalize: Normalizer, by_characters: bool
) -> Scores:
    """`name` is the normaliser's. `by_characters` is how the report should rank utterances."""
    sides = [
        [" ".join(normalize(record[side]).split()) for record in records]
        for side in ("reference", "hypothesis")
    ]
    spaced = [list(map(_with_word_breaks, texts)) for texts in sides]
    compact = [list(map(_without_word_breaks, texts)) for texts in sides]
    words = jiwer.process_words(spaced[0], spaced[1])
    characters = jiwer.process_characters(compact[0], compact[1])
    references, hypotheses = compact if by_characters else spaced
    counted = []
    for row, record in enumerate(records):
        edits = _edits(words.alignments[row])
        first = {key: record[key] for key in ("id", "reference", "hypothesis")}
        first |= {"errors": sum(edits.values()), "words": len(words.references[row]), **edits}
        first["character_errors"] = sum(_edits(characters.alignments[row]).values())
        first["characters"] = len(characters.references[row])
        first |= {"normalizer": name, "ranked_by": "characters" if by_characters else "words"}
        first |= {"scored_reference": references[row], "scored_hypothesis": hypotheses[row]}
        counted.append(first | {key: value for key, value in record.items() if key not in first})

    def column(key: str) -> np.ndarray:
        return np.array([record[key] for record in counted])

    metrics = {"wer": words.wer, "cer": characters.cer}
    metrics |= {kind: getattr(words, kind) for kind in COUNTS}
    intervals = {"wer": bootstrap(column("errors"), column("words"))}
    if by_characters:
        intervals["cer"] = bootstrap(column("character_errors"), column("characters"))
    is_empty = any(sides[0]) and not any(sides[1])
    return Scores(metrics, _examples(records), intervals, counted, {"normalizer": name}, is_empty)


def rate_to_beat(records: list[dict[str, Any]], by_characters: bool) -> float:
    """The error rate of saying nothing or, if lower, nearly that of ignoring the audio.

    For the second, each reference is scored against what the model said for another utterance of
    about its duration. `records` are those of `score_transcripts`.
    """
    if not all("scored_reference" in record for record in records):
        return 1.0
    ordered = sorted(records, key=lambda record: (record.get("audio") or {}).get("duration") or 0)
    alike = [list(same) for _, same in groupby(ordered, itemgetter("scored_reference"))]
    if len(alike) < 2:
        return 1.0
    references, hypotheses = [], []
    for same, others in zip(alike, [alike[1], *alike], strict=False):
        references += [record["scored_reference"] for record in same]
        hypotheses += [others[-1]["scored_hypothesis"]] * len(same)
    rate = (jiwer.cer if by_characters else jiwer.wer)(references, hypotheses)
    return min(_CLEAR_OF_CHANCE * rate, 1.0)


def bootstrap(errors: np.ndarray, words: np.ndarray) -> tuple[float, float]:
    """The middle 95% of the error rate, over utterances resampled with replacement."""
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(errors), size=len(errors)) for _ in range(_RESAMPLES))
    rates = [errors[drawn].sum() / max(words[drawn].sum(), 1) for drawn in draws]
    low, high = np.quantile(rates, [0.025, 0.975]).tolist()
    return low, high


def _with_word_breaks(text: str) -> str:
    """In a script that is written without spaces, each character counts as a word."""
    return " ".join(re.sub(_UNSPACED, r" \g<0> ", text).split())


def _without_word_breaks(text: str) -> str:
    """Some corpora in those scripts mark words all the same, and others do not."""
    return re.sub(f" (?={_UNSPACED})|(?<={_UNSPACED}) ", "", text)


def _edits(parts: list[jiwer.AlignmentChunk]) -> dict[str, int]:
    sizes = dict.fromkeys(["equal", *COUNTS.values()], 0)
    for part in parts:
        sizes[part.type] += max(
            part.ref_end_idx - part.ref_start_idx, part.hyp_end_idx - part.hyp_start_idx
        )
    return {name: sizes[kind] for name, kind in COUNTS.items()}


def _examples(records: list[dict[str, Any]]) -> list[str]:
    return [
        line
        for record in records[len(records) // 6 :: len(records) // 3 + 1]
        for line in (
            record["id"],
            f"  ref: {record['reference']}",
            f"  hyp: {record['hypothesis']}",
        )
    ]
