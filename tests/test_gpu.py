"""What differs on CUDA: its autocast list, fused attention, and tensors on two devices."""

import json

import numpy as np
import pytest
import soundfile
import torch
from torch import nn

import steadytrain
from fault_answers import ANSWERS, WIDENED_BY_CUDAS_AUTOCAST
from faults import BAD_ROW, FAULTS
from helpers import dit_methods, hook, read_rows, relative_error, tone_words, write_manifest
from launches import Launches
from steadytrain._util.tensors import map_tensors
from steadytrain.nn import SelfAttention

pytestmark = pytest.mark.gpu

CUDA = "cuda"
ON_GPU = f"trainer.device={CUDA}"
RECIPES = ["asr_ctc", "dit", "speech_dit"]


def moved(value):
    return map_tensors(lambda tensor: tensor.to(CUDA), value)


def reports(run):
    return [json.loads(path.read_text()) for path in run.dir.glob("incidents/*/report.json")]


@pytest.mark.parametrize("name", FAULTS)
def test_the_twenty_faults(name):
    fault, (cause, _, cure) = FAULTS[name](), ANSWERS[name]
    if name in WIDENED_BY_CUDAS_AUTOCAST:
        fault.module, fault.op, fault.has_bad_row, cause, cure = None, None, False, None, []

    def loss_fn(model, batch):
        with torch.device(CUDA):  # for the masks that the fault makes
            return fault.loss_fn(model, batch)

    step = fault.model.to(CUDA), loss_fn, moved(fault.batch), fault.precision
    report = steadytrain.diagnose(*step, loss_scale=fault.loss_scale)
    origin = report.to_dict()["origin"] or {}
    assert (report.cause, report.cure) == (cause, cure), report
    assert (origin.get("module"), origin.get("op")) == (fault.module, fault.op)
    assert report.samples == ([BAD_ROW] if fault.has_bad_row else [])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_nan_that_passes_through_attention_is_traced(cli, recipe, precision):
    spoils = hook("Rescale", module="blocks.0.attention.qkv", factor="nan")
    run = cli.train(recipe, ON_GPU, f"trainer.precision={precision}", *spoils, steps=1)
    (report,) = reports(run)
    assert report["origin"]["module"] == "blocks.0.attention.qkv", report


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_corrupt_recording_is_named(cli, tones, other_tones, tmp_path, precision):
    audio = tone_words("do re")
    audio[100] = 1e30
    soundfile.write(tmp_path / "bad.wav", audio, 16_000, "FLOAT")
    bad = {"id": "bad", "audio_filepath": str(tmp_path / "bad.wav"), "text": "do re"}
    manifest = write_manifest(tmp_path / "rows.jsonl", [*read_rows(tones), bad])
    data = [f"data.train={manifest}", f"data.valid={other_tones}", f"trainer.precision={precision}"]
    run = cli.train("asr_ctc", ON_GPU, *data, steps=12)
    assert run.status == 0, run.err
    assert [(r["cause"], r["samples"]) for r in reports(run)] == [("bad_input", ["bad"])]


@pytest.mark.parametrize("recipe", ["asr_ctc", "dit"])
def test_an_overflow_is_healed_and_its_incident_replays(cli, recipe):
    dies = [ON_GPU, "trainer.precision=fp16", "stability=none", *hook("LargeBranches")]
    run = cli.train(recipe, *dies, "stability.heal=true", "trainer.accumulate=2", steps=10)
    assert run.summary["skipped_steps"] == 0, run.err
    (healing,) = run.summary["healed"]
    assert healing["cure"][0] == "stability.fp32_residual=true"
    assert "stability.fp32_residual=true" in cli("diagnose", run.dir).out


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resumed_run_goes_on_as_an_unbroken_one(cli, recipe):
    settings = [ON_GPU, "checkpoint.every_steps=3", "data.workers=1"]
    whole = cli.train(recipe, *settings, steps=6)
    cli.train(recipe, *settings, *hook("Crash", step=5), steps=6, into="broken")
    resumed = cli.train(recipe, *settings, steps=6, into="broken")
    assert (whole.status, resumed.status) == (0, 0), whole.err + resumed.err
    assert "Resuming after step 3" in resumed.err and "valid/loss" in whole.summary["metrics"]
    assert resumed.summary["metrics"] == pytest.approx(whole.summary["metrics"], rel=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_dits_methods_train_and_sample_as_on_the_cpu(cli, tiny_dino, precision):
    settings = [*dit_methods(tiny_dino), "sampling.sampler=sde", "trainer.log_every=1"]
    run = cli.train("dit", *settings, ON_GPU, f"trainer.precision={precision}", steps=3)
    assert run.status == 0 and list(run.dir.glob("previews/*.png")), run.err
    on_cpu = cli.train("dit", *settings, steps=3)
    for name in ("train/loss", "train/repa"):
        assert run.metrics[0][name] == pytest.approx(on_cpu.metrics[0][name], rel=0.02)


def test_a_loaded_model_takes_tensors_from_the_cpu(cli):
    run = cli.train("asr_ctc", ON_GPU)
    inputs = torch.randn(2, 8000), torch.tensor([8000, 6000])
    exact = steadytrain.load(run.dir, "trainer.device=cpu")(*inputs)[0]
    assert relative_error(steadytrain.load(run.dir)(*inputs)[0], exact) < 1e-5
    assert isinstance(
        steadytrain.load(run.dir).transcribe(np.float32(tone_words("do")), 16_000), str
    )


def test_the_doctors_fp32_is_not_tf32():
    model = nn.Conv1d(64, 64, 3).to(CUDA)
    batch, seen = torch.randn(8, 64, 256, device=CUDA), []

    def loss_fn(model, batch):
        seen.append(model(batch))
        return seen[-1].square().mean()

    steadytrain.diagnose(model, loss_fn, batch, "fp16")
    wide = next(output.detach() for output in seen if output.dtype == torch.float32)
    with torch.no_grad():
        by_default = model(batch)
        exact = model.double()(batch.double())
    assert relative_error(wide, exact) < 1e-5 < relative_error(by_default, exact)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_guard_replays_the_devices_random_numbers(precision):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).to(CUDA)
    guard = steadytrain.StepGuard(model, torch.optim.AdamW(model.parameters()), precision)

    def unlucky(model, rows):
        return (model(rows).float().exp() * (torch.rand(6, 1, device=CUDA) > 0.05)).sqrt().mean()

    verdicts = [guard.step(unlucky, torch.randn(6, 4, device=CUDA)) for _ in range(30)]
    assert {verdict.report.origin.op for verdict in verdicts if not verdict.updated} == {"sqrt"}
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.parametrize("backend", ["efficient", "flash", "math"])
def test_the_chosen_attention_backend_runs(backend):
    model = SelfAttention(64, 2, steadytrain.Stability()).to(CUDA)
    steadytrain.stabilize(model, [f"stability.attention_backend={backend}"])
    with torch.autocast(CUDA, torch.float16), Launches() as seen:
        model(torch.randn(2, 16, 64, device=CUDA))
    fused = [name for name in seen.counts if name.startswith("_scaled_dot_product")]
    has_flash = torch.cuda.get_device_capability() >= (8, 0)
    falls_back = backend == "math" or (backend == "flash" and not has_flash)
    assert fused == ([] if falls_back else [f"_scaled_dot_product_{backend}_attention"])


@pytest.mark.parametrize("recipe", ["asr_ctc", "speech_dit"])
def test_padded_evaluation_equals_the_cpus(cli, recipe):
    run = cli.train(recipe, ON_GPU, "data.workers=auto")
    on_cpu = json.loads(cli("eval", run.dir, "trainer.device=cpu", "--json").out)
    assert run.summary["metrics"]["valid/loss"] == pytest.approx(on_cpu["valid/loss"], rel=1e-4)


@pytest.mark.parametrize("moves_late", [False, True])
def test_the_guard_finds_the_gpu_beside_an_embedding_on_the_cpu(moves_late):
    def loss_fn(model, tokens):
        dtypes.append((output := model[1](model[0](tokens).to(CUDA))).dtype)
        return output.float().square().mean()

    model, dtypes = nn.ModuleList([nn.Embedding(4, 8), nn.Linear(8, 1)]), []
    model[1].to("cpu" if moves_late else CUDA)
    flags = steadytrain.Stability(clip_norm=1e-3)
    guard = steadytrain.StepGuard(model, torch.optim.SGD(model.parameters(), 0.1), "bf16", flags)
    model[1].to(CUDA)
    assert guard.step(loss_fn, torch.arange(4)).updated
    assert dtypes[0] == torch.bfloat16
