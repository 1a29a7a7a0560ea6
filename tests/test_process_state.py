"""Training, loading, charts and export leave the settings of the process alone."""

import json
import logging
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import steadytrain
from helpers import hook, small
from steadytrain import InputError, Signature
from steadytrain.inference.onnx import write_onnx
from steadytrain_recipes.dit import Dit

# In a new process, so that the first import of each library happens inside our code.
SCRIPT = """
import json, logging
from steadytrain.report.charts import Chart, Line
from steadytrain.pretrained import import_quietly, loading

def state():
    import diffusers, matplotlib, transformers
    from huggingface_hub.utils import are_progress_bars_disabled as hub_is_off

    names = ("httpx", "matplotlib", "transformers", "diffusers")
    return {
        "levels": [logging.getLogger(name).level for name in names],
        "bars": [each.logging.is_progress_bar_enabled() for each in (transformers, diffusers)],
        "hub": [hub_is_off(), hub_is_off("mine")],
        "plots": repr(dict.items(matplotlib.rcParams)),
    }

with loading("key", "name"):
    import_quietly("transformers", "key"), import_quietly("diffusers", "key")
    states = {"inside": state()}
states["first"] = state()

from huggingface_hub.utils import disable_progress_bars
disable_progress_bars("mine")
for name in ("httpx", "matplotlib", "transformers"):
    logging.getLogger(name).setLevel(logging.INFO)
states["before"] = state()
import_quietly("transformers", "key")
try:
    with loading("key", "name"):
        states["inside again"] = state()
        raise OSError
except ValueError:
    pass
Chart("title", [Line("", "red", [(1, 1.0)])]).svg(1)
print(json.dumps(states | {"after": state()}))
"""


def test_libraries_are_quiet_only_while_they_load_or_draw(monkeypatch):
    for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "TRANSFORMERS_VERBOSITY", "DIFFUSERS_VERBOSITY"):
        monkeypatch.delenv(name, raising=False)
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    states = json.loads(done.stdout)
    for inside in (states["inside"], states["inside again"]):
        assert inside["levels"][2:] == [logging.ERROR] * 2 and inside["bars"] == [False, False]
    assert states["first"]["levels"] == [0, 0, logging.WARNING, logging.WARNING]
    assert states["first"]["bars"] == [True, True] and states["first"]["hub"] == [False, False]
    assert states["after"] == states["before"]


def test_onnx_export_restores_the_disabled_log_level(monkeypatch, tmp_path):
    def fail(*args, **kwargs):
        raise torch.onnx.OnnxExporterError("no")

    monkeypatch.setattr("torch.onnx.export", fail)
    monkeypatch.setattr("steadytrain.inference.onnx.import_extra", lambda *_: None)
    logging.disable(logging.INFO)
    try:
        with pytest.raises(InputError):
            write_onnx(torch.nn.ReLU(), Signature([{}], {}, []), "fp32", {}, tmp_path / "a.onnx")
        assert logging.root.manager.disable == logging.INFO
    finally:
        logging.disable(logging.NOTSET)


class Meddling(Dit):
    def build_model(self):
        os.environ["SET_ON_FIRST_USE"] = "1"  # as the compiler and W&B do
        model = super().build_model()
        model.theirs = torch.nn.Linear(64, 64)
        return model


def process_state():
    backends, root = torch.backends, logging.getLogger()
    return {
        "environment": dict(os.environ),
        "tf32": [backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32],
        "matmuls": torch.get_float32_matmul_precision(),
        "attention": backends.cuda.cudnn_sdp_enabled(),
        "logging": [root.level, list(root.handlers)],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "streams": [sys.stdout, sys.stderr],
        "random": [torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]],
    }


@pytest.mark.parametrize("tf32", [True, False])
def test_train_and_load_change_nothing_in_the_process(cli, tones, tf32):
    before, settings = process_state(), ["trainer.max_steps=2", f"trainer.tf32={tf32}"]
    run = steadytrain.train(*small("dit", tones), *settings, recipe=Meddling)
    assert process_state() == before
    loaded = steadytrain.load(run.dir)
    assert len(list(loaded.sample(per_class=1))) == 10
    assert process_state() == before
    assert type(loaded.model.theirs) is torch.nn.Linear
    fails = hook("Raise", place="dataset", step=2)
    with pytest.raises(LookupError):
        steadytrain.train(*small("asr_ctc", tones), *settings, *fails)
    assert process_state() == before
