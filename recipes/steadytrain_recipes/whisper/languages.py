"""Find the language of each utterance, and that of a corpus."""

import logging
from typing import Any

import numpy as np
import torch

from steadytrain import InputError
from steadytrain.data import Dataset, Utterances
from steadytrain_recipes.whisper.checkpoint import KEY, Checkpoint
from steadytrain_recipes.whisper.generation import open_windows

log = logging.getLogger(__name__)

AUTO = "auto"
_UTTERANCES, _SURE, _CERTAIN = 24, 0.5, 0.8


def stated_code(
    name: str | None, source: str, checkpoint: Checkpoint, given: str | None
) -> str | None:
    """Of the language that `source` states. None leaves it to `given`, which is model.language."""
    if not name or (code := checkpoint.language_code(name)):
        return code if name else None
    if not checkpoint.languages:
        raise InputError(
            f"{source}: the language is {name}, and {KEY} knows only English. Use another, or set "
            "data.ignore_columns to the language's column."
        )
    if not given:
        raise InputError(
            f"{source}: Whisper has no token for the language {name}. Set model.language to a "
            f"related one, or to auto. {checkpoint.similar_languages(name)}"
        )
    return None


def stated_codes(
    utterances: Utterances, checkpoint: Checkpoint, given: str | None
) -> dict[str, str | None]:
    """By each name that the utterances state, which is empty for those that state none."""
    groups = utterances.languages()
    firsts = np.unique(groups.numbers, return_index=True)[1].tolist()
    rows = ((groups.names[groups.numbers[first]], utterances[first].source) for first in firsts)
    return {name: stated_code(name, source, checkpoint, given) for name, source in rows}


@torch.no_grad()
def detect_language(model: Any, dataset: Dataset, checkpoint: Checkpoint) -> str:
    """From utterances across the corpus. It is `AUTO` if they are in several languages."""
    rows = []
    for index in np.unique(np.linspace(0, len(dataset) - 1, _UTTERANCES).astype(int)).tolist():
        try:
            features = dataset.batch([index], [np.random.default_rng(0)], False)["features"]
        except InputError:  # training counts and names it
            continue
        found = open_windows(model, features.to(model.device), checkpoint).languages
        rows += [found[0]] if found.isfinite().all() else []
    if not rows:
        raise InputError("No utterance could be read to detect the language. Set model.language.")
    scores, codes = torch.stack(rows), list(checkpoint.languages)
    counts = (scores > _CERTAIN).sum(0).tolist()
    if len(several := [code for code, n in zip(codes, counts, strict=True) if n > 1]) > 1:
        log.warning(
            "Detected several languages (%s), so each utterance's is detected as it is read. A "
            "language column in the manifest would be surer.",
            ", ".join(several),
        )
        return AUTO
    share, best = scores.mean(0).max(0)
    log.log(
        logging.INFO if share > _SURE else logging.WARNING,
        "Detected the language %s, with a probability of %.0f%%. If that is wrong, set "
        "model.language to its code or, for a mix of languages, to auto.",
        *(codes[int(best)], 100 * share),
    )
    return codes[int(best)]
