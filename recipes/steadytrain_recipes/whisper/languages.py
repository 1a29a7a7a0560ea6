"""Detect the language of a corpus."""

import logging
from typing import Any

import numpy as np
import torch

from steadytrain import InputError
from steadytrain_recipes.whisper.checkpoint import Checkpoint
from steadytrain_recipes.whisper.dataset import WhisperDataset
from steadytrain_recipes.whisper.generation import language_scores

log = logging.getLogger(__name__)

_UTTERANCES, _SURE = 8, 0.5


@torch.no_grad()
def detect_language(model: Any, dataset: WhisperDataset, checkpoint: Checkpoint) -> str:
    """From a few utterances across the corpus."""
    scores = []
    for index in np.unique(np.linspace(0, len(dataset) - 1, _UTTERANCES).astype(int)).tolist():
        try:
            features = dataset.batch([index], [np.random.default_rng(0)], False)["features"]
        except InputError:  # training counts and names it
            continue
        found = language_scores(model, features.to(model.device), checkpoint)[0]
        scores += [found[0]] if found.isfinite().all() else []
    if not scores:
        raise InputError("No utterance could be read to detect the language. Set model.language.")
    share, best = torch.stack(scores).mean(0).max(0)
    code = list(checkpoint.languages)[int(best)]
    log.log(
        logging.INFO if share > _SURE else logging.WARNING,
        "Detected the language %s, with a probability of %.0f%%. If that is wrong, set "
        "model.language to its code or, for a mix of languages, to auto.",
        *(code, 100 * share),
    )
    return code
