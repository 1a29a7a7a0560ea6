"""Loading, charts and export leave the logging and plotting settings of the process alone."""

import json
import logging
import subprocess
import sys

import pytest
import torch

from steadytrain import InputError, Signature
from steadytrain.inference.onnx_export import write_onnx

# In a new process, so that the first import of each library happens inside our code.
SCRIPT = """
import json, logging
from steadytrain.html_report.charts import Chart, Line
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
    monkeypatch.setattr("steadytrain.inference.onnx_export.import_extra", lambda *_: None)
    logging.disable(logging.INFO)
    try:
        with pytest.raises(InputError):
            write_onnx(torch.nn.ReLU(), Signature([{}], {}, []), "fp32", {}, tmp_path / "a.onnx")
        assert logging.root.manager.disable == logging.INFO
    finally:
        logging.disable(logging.NOTSET)
