"""Error rates, with their uncertainty."""

import logging
from typing import Any

import jiwer
import numpy as np

from steadytrain import Scores

log = logging.getLogger(__name__)

_RESAMPLES = 1000


def score_transcripts(records: list[dict[str, Any]]) -> Scores:
    references = [record["reference"] for record in records]
    hypotheses = [record["hypothesis"] for record in records]
    if any(references) and not any(hypotheses):
        log.warning(
            "The model emits only blanks (blank_share is 1). That is normal early in a run. "
            "If it lasts, train longer, lower optim.lr, or check that text and audio match."
        )
    examples = []
    for record in records[len(records) // 6 :: len(records) // 3 + 1]:
        examples += [
            record["id"],
            f"  ref: {record['reference']}",
            f"  hyp: {record['hypothesis']}",
        ]
    aligned = jiwer.process_words(references, hypotheses)
    counted = [
        record | {"errors": sum(map(_errors, parts)), "words": len(words)}
        for record, parts, words in zip(
            records, aligned.alignments, aligned.references, strict=True
        )
    ]
    interval = bootstrap(*(np.array([r[key] for r in counted]) for key in ("errors", "words")))
    rates = {"wer": aligned.wer, "cer": jiwer.cer(references, hypotheses)}
    return Scores(rates, examples, {"wer": interval}, counted)


def bootstrap(errors: np.ndarray, words: np.ndarray) -> tuple[float, float]:
    """The middle 95% of the error rate, over utterances resampled with replacement."""
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(errors), size=len(errors)) for _ in range(_RESAMPLES))
    rates = [errors[drawn].sum() / max(words[drawn].sum(), 1) for drawn in draws]
    low, high = np.quantile(rates, [0.025, 0.975]).tolist()
    return low, high


def _errors(part: jiwer.AlignmentChunk) -> int:
    sizes = (part.ref_end_idx - part.ref_start_idx, part.hyp_end_idx - part.hyp_start_idx)
    return 0 if part.type == "equal" else max(sizes)
