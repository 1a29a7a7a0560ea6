import gc
import logging
import os
import re
import sys
from types import ModuleType

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from helpers import CRASH_WARNINGS, Cli, small, write_captioned, write_tone_corpus
from shortcuts import take_shortcuts
from steadytrain.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

take_shortcuts()
# torch lists its constructors for `with torch.device` once. If that is while transformers has
# swapped `linspace` for its own, the real one ignores the device ever after.
with torch.device("cpu"):
    torch.empty(0)
# The first backward pass starts a thread for each device, after which `Forked` cannot train.
# Fake tensors, as in an export, register a device, so that pass has to come before any test.
torch.zeros((), requires_grad=True).backward()


def pytest_addoption(parser):
    parser.addoption("--skip-missing", action="store_true", help="skip files that need an extra")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    missing = re.search(r"No module named '(\w+)'", str(report.longrepr)) if report.failed else None
    if missing and collector.config.getoption("--skip-missing"):
        report.outcome = "skipped"
        report.longrepr = str(collector.path), 1, f"{missing[1]} is not installed"
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item):
    # pytest has added handlers here, and the compiler would print every graph for them.
    logging.getLogger("torch.__trace").handlers.clear()
    result = yield
    # Training outlives a crash of the doctor or the report, so a test might not notice one.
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


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Accelerate collects garbage for every run, which would scan all that was ever imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _gpu_only_if_marked(request, monkeypatch):
    """So that `trainer.device=auto` is the CPU in the other tests, also on a machine with a GPU."""
    if torch.cuda.is_available() and not request.node.get_closest_marker("gpu"):
        torch.cuda.init()  # while it can still see them
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_charts(request, monkeypatch):
    """Drawing them, and encoding audio, takes longer than most of these runs do."""
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr("steadytrain.report.charts._drawn", lambda title, draw: "")
        monkeypatch.setattr("steadytrain.report.samples._sound", lambda record: None)


@pytest.fixture(autouse=True)
def _no_frechet(request, monkeypatch):
    """It would download DINOv2 for each `eval` of a DiT."""
    if not request.node.get_closest_marker("frechet"):
        monkeypatch.setattr("steadytrain_recipes.dit.Dit._frechet", None)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """A folder that the first worker to ask fills, and all share. Tests must not change it."""
    base = tmp_path_factory.getbasetemp()
    root = base if worker_id == "master" else base.parent

    def folder(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                (root / name).mkdir(exist_ok=True)
                fill(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return folder


@pytest.fixture(scope="session")
def tone_runs(made_once, tones):
    """By kind of token, a run that has learnt the tones."""

    def train(kind, folder):
        settings = [f"tokenizer.kind={kind}", "tokenizer.vocab_size=12", "trainer.max_steps=200"]
        settings += [f"run.dir={folder}", "augment.frequency_masks=0", "features.mels=24"]
        settings += ["augment.time_masks_per_second=0", "model.dropout=0", "optim.lr=1e-2"]
        assert main(["train", *small("asr_ctc", tones), *settings]) == 0

    return lambda kind="word": made_once(f"{kind}-run", lambda folder: train(kind, folder))


@pytest.fixture(scope="session")
def tones(made_once):
    """The manifest of a small corpus in which each word is a tone."""
    return made_once("tones", write_tone_corpus) / "train.jsonl"


@pytest.fixture(scope="session")
def other_tones(made_once):
    """The same texts as `tones`, recorded again."""
    return (
        made_once("other-tones", lambda folder: write_tone_corpus(folder, 40, 40)) / "train.jsonl"
    )


@pytest.fixture(scope="session")
def pipeline(made_once):
    """The folder of a tiny pipeline, by the name of the function in `pipelines` that makes it."""

    def save(name, folder):
        import pipelines

        torch.manual_seed(0)
        pipelines.save(getattr(pipelines, name)(), folder)

    return lambda name: made_once(name, lambda folder: save(name, folder))


@pytest.fixture(scope="session")
def tiny_whisper(made_once):
    def save(folder):
        import speech_models

        torch.manual_seed(0)
        speech_models.write_whisper(folder)

    return made_once("whisper", save)


@pytest.fixture(scope="session")
def tiny_dino(made_once):
    def save(folder):
        import transformers

        torch.manual_seed(0)
        sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.Dinov2Config(**sizes, patch_size=14, initializer_range=0.3)
        transformers.Dinov2Model(config).save_pretrained(folder)

    return made_once("dino", save)


@pytest.fixture(scope="session")
def captioned(made_once):
    return made_once("captioned", write_captioned)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, tones):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield Cli(tmp_path, capsys, tones)
    for name in sys.modules.keys() - before:  # a test's own modules must not reach the next
        module = sys.modules[name]
        if type(module) is ModuleType and str(tmp_path) in str(vars(module).get("__file__")):
            del sys.modules[name]


@pytest.fixture(params=["asr_ctc", "dit"])
def recipe(request):
    return request.param
