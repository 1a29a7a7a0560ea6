"""`auto` for the precision and the loader's workers, on GPUs that the tests describe."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import yaml

import steadytrain
from steadytrain import schema
from steadytrain.config.compose import compose
from steadytrain.distributed import device as hardware
from steadytrain.distributed.device import ParallelConfig, pick_device
from steadytrain.recipe import load_recipe

AUTO = ["trainer.precision=auto", "data.workers=auto"]
CUDA = torch.device("cuda")


@pytest.fixture
def gpu(monkeypatch):
    def of_capability(major, built=("sm_60", "sm_70", "sm_80"), has_driver=True):
        def supports_bf16(including_emulation=True):
            return major >= 8 or including_emulation

        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: has_driver)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built))
        monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", supports_bf16)
        properties = SimpleNamespace(multi_processor_count=100)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)

    return of_capability


@pytest.mark.parametrize(("major", "precision"), [(6, "fp32"), (7, "fp16"), (8, "bf16")])
def test_a_gpu_gets_the_precision_that_it_has_units_for(gpu, major, precision):
    gpu(major)
    config = load_recipe(compose(["recipe=dit", *AUTO])).config
    config.resolve_auto()
    assert config.trainer.precision == precision
    refusal = pytest.raises(steadytrain.InputError, match="no units for bf16")
    with nullcontext() if precision == "bf16" else refusal:
        pick_device(ParallelConfig(precision="bf16"))


@pytest.mark.parametrize(("has_units", "precision"), [(True, "bf16"), (False, "fp32")])
def test_a_cpu_that_only_emulates_bf16_gets_fp32(monkeypatch, has_units, precision):
    monkeypatch.setattr(hardware, "is_emulated", lambda *_: False)  # as with any AVX-512
    monkeypatch.setattr(hardware.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_units)
    assert hardware.best_precision(torch.device("cpu")) == precision


@pytest.mark.parametrize(
    ("allowed", "processes", "launcher", "workers"),
    [(64, 1, "", 8), (1, 1, "", 0), (32, 8, "TORCHELASTIC_RUN_ID", 3), (6, 8, "SLURM_JOB_ID", 5)],
)
def test_a_rank_gets_workers_for_its_share_of_the_cores(
    monkeypatch, allowed, processes, launcher, workers
):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    monkeypatch.setenv(launcher or "NO_LAUNCHER", "1")
    assert hardware.best_workers(CUDA) == workers


def test_ranks_on_different_gpus_agree(gpu):
    gpu(9)
    config = load_recipe(compose(["recipe=dit", *AUTO])).config
    others = iter([0.1, ["fp16", 0]])
    config.resolve_auto(SimpleNamespace(gather=lambda mine: [mine, next(others)], size=2))
    assert config.machine_speed == 0.2
    assert (config.trainer.precision, config.data.workers) == ("fp16", 0)


def test_a_run_stores_what_was_chosen_and_keeps_it(cli, monkeypatch):
    monkeypatch.setattr(schema, "best_precision", lambda device: "bf16")
    run = cli.train("dit", *AUTO, into="run")
    stored = yaml.safe_load((run.dir / "config.yaml").read_text())
    assert (stored["trainer"]["precision"], stored["data"]["workers"]) == ("bf16", 0)
    assert "Changed since" not in cli.train("dit", *AUTO, into="run").err
    monkeypatch.setattr(schema, "best_precision", lambda device: "fp32")
    assert "bf16 on cpu" in cli("train", "run.dir=run", "trainer.max_steps=5").err
    assert steadytrain.load(run.dir).config.trainer.precision == "bf16"
    assert steadytrain.load(run.dir, *AUTO).config.trainer.precision == "fp32"


@pytest.mark.parametrize("value", ["-1", "many", "true", "1.5"])
def test_a_bad_count_of_workers_names_the_key(cli, value):
    run = cli.train("dit", f"data.workers={value}")
    assert (run.status, "data.workers=" in run.err, "write auto" in run.err) == (2, True, True)


@pytest.mark.parametrize(
    ("machine", "cause"),
    [({"has_driver": False}, "driver is probably too old"), ({"built": ["sm_75"]}, "sm_60")],
)
def test_a_gpu_that_torch_cannot_use_is_passed_over_unless_it_is_asked_for(
    gpu, caplog, machine, cause
):
    gpu(6, **machine)
    assert pick_device(ParallelConfig()).type == "cpu"
    (line,) = caplog.messages
    assert cause in line and "\n" not in line
    with pytest.raises(steadytrain.InputError, match=cause):
        pick_device(ParallelConfig(device="cuda"))
