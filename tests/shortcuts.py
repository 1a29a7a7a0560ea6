"""What the tests' processes leave out, because it takes longer than most of their runs do."""

import copy
import gc
import os
from pathlib import Path

import torch

from steadytrain.config import files
from steadytrain.config.groups import SHIPPED_CONF


def take_shortcuts():
    # The test models are too small to gain from threads, which would compete with other jobs.
    torch.set_num_threads(1)
    # With torch and transformers imported, full collections are slow.
    gc.set_threshold(100_000)
    os.fsync = lambda descriptor: None  # it matters only when the machine itself goes down
    compose, composed = files._composed, {}

    def once_for_each_choice(loader, name, picks):
        folders = [source.path for source in loader.get_sources() if source.scheme() == "file"]
        if folders != [str(SHIPPED_CONF)] or any(pick.startswith("hydra.") for pick in picks):
            return compose(loader, name, picks)
        if (key := (name, *picks)) not in composed:
            composed[key] = compose(loader, name, picks)
        config, written = copy.deepcopy(composed[key])
        config.hydra.runtime.cwd = str(Path.cwd())
        return config, written

    files._composed = once_for_each_choice
