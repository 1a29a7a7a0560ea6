import functools
import gc
import logging
import os
import sys
from types import ModuleType

import pytest
import torch
from hypothesis import settings

from helpers import CRASH_WARNINGS, Cli, small, write_tone_corpus
from steadytrain.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# The test models are too small to gain from threads, and threads fight other jobs for the cores.
torch.set_num_threads(1)
# With torch and transformers imported, full collections are slow.
gc.set_threshold(100_000)
# torch lists its constructors for `with torch.device` once. If that is while transformers has
# swapped `linspace` for its own, the real one ignores the device ever after.
with torch.device("cpu"):
    torch.empty(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Training outlives a crash of the doctor or the report, so no test would notice one."""
    result = yield
    crashes, _crashes[:] = _crashes[:], []
    assert bool(crashes) == bool(item.get_closest_marker("crashes")), crashes
    return result


def _note_crash(record):
    if any(warning in record.getMessage() for warning in CRASH_WARNINGS):
        _crashes.append(record.getMessage())
    return False


_crashes, _watcher = [], logging.Handler(logging.WARNING)
_watcher.addFilter(_note_crash)
logging.getLogger("steadytrain").addHandler(_watcher)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_charts(request, monkeypatch):
    """Drawing takes longer than most of these runs do."""
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr("steadytrain.html_report.charts.Chart.svg", lambda chart, last_step: "")


@pytest.fixture(scope="session")
def tone_runs(tmp_path_factory, tones):
    """By kind of token, a run that has learnt the tones. Tests must not change it."""

    @functools.cache
    def trained(kind):
        folder = tmp_path_factory.mktemp("run")
        settings = [f"tokenizer.kind={kind}", "tokenizer.vocab_size=12", "trainer.max_steps=250"]
        settings += [f"run.dir={folder}", "augment.speeds=[1.0]", "augment.frequency_masks=0"]
        settings += ["augment.time_masks_per_second=0", "model.dropout=0", "optim.lr=1e-2"]
        assert main(["train", *small("asr_ctc", tones), *settings]) == 0
        return folder

    return lambda kind="word": trained(kind)  # the cache would tell a default from its value


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    """The manifest of a small corpus in which each word is a tone."""
    return write_tone_corpus(tmp_path_factory.mktemp("tones"))


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, tones):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield Cli(tmp_path, capsys, tones)
    for name, module in list(sys.modules.items()):  # a test's own modules must not reach the next
        if type(module) is ModuleType and str(tmp_path) in str(vars(module).get("__file__")):
            del sys.modules[name]


@pytest.fixture(params=["asr_ctc", "dit"])
def recipe(request):
    return request.param
