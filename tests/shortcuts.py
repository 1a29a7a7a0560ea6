"""What the tests' processes leave out, because it takes longer than most of their runs do."""

import copy
import gc
import os
from pathlib import Path

import torch

from steadytrain.config import files


def take_shortcuts():
    # The test models are too small to gain from threads, which would compete with other jobs.
    torch.set_num_threads(1)
    # With torch and transformers imported, full collections are slow.
    gc.set_threshold(100_000)
    os.fsync = lambda descriptor: None  # it matters only when the machine itself goes down
    compose, composed = files._composed, {}

    def once_for_each_choice(picks, folder):
        own = {(f.relative_to(folder), f.read_text()) for f in Path(folder).rglob("*.yaml")}
        if (key := (*picks, frozenset(own))) not in composed:
            composed[key] = compose(picks, folder)
        return copy.deepcopy(composed[key])

    files._composed = once_for_each_choice
