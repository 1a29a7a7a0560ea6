"""Real processes under torchrun, with DDP and FSDP2."""

import json
import os
import shutil
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import plain_loops
from fault_answers import ANSWERS
from helpers import REPO, Result, assert_same, dit_methods, fine_tune, hook, relative_error, small
from launching import finished, on_loopback, torchrun, without_crashes
from steadytrain.cli import main
from steadytrain.distributed import process_group

ONE_STEP = [*hook("Probe"), "stability.clip_norm=null", "trainer.max_steps=1"]
RESUMABLE = ["trainer.max_steps=8", "trainer.log_every=3", "trainer.precision=fp16"]
RESUMABLE += ["trainer.loss_scale.initial=1000000", "ema.decay=0.9", "model.depth=1"]
THAWED = ["optim.freeze=blocks", "optim.freeze_steps=2", "optim.lr_factors.label=3"]
THAWED += ["model.depth=1", "optim=adamw", "schedule.warmup=0", "schedule.final=1"]
SETTINGS = {
    "step": [*ONE_STEP, "trainer.accumulate=2"],
    "flags_on": [
        *ONE_STEP,
        "trainer.precision=bf16",
        "stability.fp32_modules=[blocks.1.attention]",
    ],
}
SPEECH_SETTINGS = {
    "uneven": [*ONE_STEP, "trainer.accumulate=100", "trainer.activation_checkpointing=true"],
}
SPEECH_SETTINGS["uneven"] += ["model.depth=1"]
DIT_SETTINGS = {
    "clamped": [*ONE_STEP, "stability.grad_clamp=1e-4"],
    "flags_off": [*ONE_STEP, "trainer.precision=fp16", "stability=none"],
    "bad_rank": [*hook("BadRank", step=2, rank=1), "stability=debug", "trainer.max_steps=3"],
    "whole": RESUMABLE,
    "stopped": [*RESUMABLE, *hook("Signal", step=4, name="SIGTERM", rank=1)],
    "healed": [*hook("LargeGates"), "trainer.precision=fp16", "stability=none"],
    "rolled_back": [*hook("Wreck", step=6, factor=1e20), "checkpoint.every_steps=4"],
    "rescued": ["optim=adamw", "optim.lr=1", "stability.heal=true", "trainer.max_steps=12"],
    "fails_on_rank_1": [*RESUMABLE, *hook("Raise", place="dataset", step=4, rank=1)],
    "validation_fails": [*RESUMABLE, *hook("Raise", place="validation", step=8, rank=1)],
    "hook_fails": [*RESUMABLE, *hook("Raise", place="on_step", step=4, rank=1)],
    "row_fails": [*RESUMABLE, *hook("Raise", place="on_metrics", step=3, rank=1)],
    "counted": [*hook("Collectives"), "trainer.max_steps=5", "trainer.log_every=2"],
    "thawed": [*THAWED, "trainer.max_steps=3"],
    "hook_stops": [*THAWED, *hook("Stop", step=1, rank=1), "trainer.max_steps=9"],
    "methods": [*ONE_STEP, *dit_methods("${oc.env:TINY_DINO}")],
    "lone_sample": [*ONE_STEP, "data.batch_size=1"],
}
DIT_SETTINGS["counted"] += ["doctor.watch_every=2", "model.depth=3", "model.swiglu=true"]
DIT_SETTINGS["healed"] += [
    "stability.heal=true",
    "trainer.max_steps=2",
    "model.depth=1",
    "optim=adamw",
]
DIT_SETTINGS["rolled_back"] += [
    "stability.max_bad_steps=2",
    "trainer.max_steps=10",
    "model.depth=1",
]

FINE_TUNE = ["recipe=own", "recipe._target_=foreign.FineTune", "trainer.max_steps=3"]
FINE_TUNING = {
    "half_base": [
        *(*FINE_TUNE, "model.massive=30000", "trainer.precision=fp16", "stability=none"),
        *("stability.heal=true", "trainer.activation_checkpointing=true"),
    ],
    "taught": ["recipe=own", "recipe._target_=new_recipes.Taught", "trainer.max_steps=3"],
    "fp8_base": [*FINE_TUNE, "model.frozen=fp8", "model.trainable=bf16"],
}


def overrides(recipe, tones, name):
    # Three batches of speech in an epoch, so that the first has an odd number of utterances.
    speech = ["model.dropout=0", "data.batch_seconds=7"] if recipe == "asr_ctc" else []
    odd = ["data.batch_size=15"] if recipe == "dit" else []
    return [
        *small(recipe, tones),
        *speech,
        *odd,
        *(SETTINGS | SPEECH_SETTINGS | DIT_SETTINGS)[name],
    ]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    return request.param


def launch_all(folder, tones, lora, device):
    """Two agents of torchrun stand for two nodes."""
    plan = {}
    for strategy in ("ddp", "fsdp"):
        for recipe, names in {"asr_ctc": SPEECH_SETTINGS, "dit": DIT_SETTINGS}.items():
            steps = [(name, name, name) for name in SETTINGS | names]
            if recipe == "dit":
                steps += [("first_half", "stopped", "resumed"), ("resumed", "whole", "resumed")]
            for name, settings, into in steps:
                plan[f"{strategy}/{recipe}/{name}"] = [
                    *("train", *overrides(recipe, tones, settings)),
                    *(f"trainer.strategy={strategy}", f"trainer.device={device}"),
                    f"run.dir={folder / strategy / recipe / into}",
                ]
        plan[f"{strategy}/own/step"] = [
            *("train", "recipe=own", *SETTINGS["step"], f"run.dir={folder / strategy}/own/step"),
            *(f"trainer.strategy={strategy}", f"trainer.device={device}"),
        ]
        for name, settings in FINE_TUNING.items():
            plan[f"{strategy}/own/{name}"] = [
                *("train", *settings, f"run.dir={folder / strategy}/own/{name}"),
                *(f"trainer.strategy={strategy}", f"trainer.device={device}"),
            ]
        stop = hook("Signal", step=2, name="SIGTERM", rank=1)
        for name, into, more in [("lora_stopped", "lora", stop), ("lora", "lora", [])]:
            plan[f"{strategy}/{name}"] = [
                *("train", *lora, *more, f"run.dir={folder / strategy / into}"),
                *(f"trainer.strategy={strategy}", f"trainer.device={device}"),
            ]
    sweep = ["trainer.strategy=ddp,fsdp", f"trainer.device={device}", "--multirun"]
    plan["sweep"] = ["train", *overrides("asr_ctc", tones, "step"), *sweep]
    assert main(["new", "own", "--dir", str(folder)]) == 0
    (folder / "plan.json").write_text(json.dumps(plan))
    nodes = [*on_loopback(), "--nnodes=2", "--nproc-per-node=1"]
    script = [REPO / "tests/fixtures/on_ranks.py", folder / "plan.json", device]
    agents = [
        torchrun(folder, *nodes, f"--node-rank={n}", *script, CUDA_VISIBLE_DEVICES=n) for n in "01"
    ]
    outputs = [finished(agent) for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], "\n".join(outputs)


@pytest.fixture(scope="module", autouse=True)
def _teacher(tiny_dino):
    with mock.patch.dict(os.environ, TINY_DINO=str(tiny_dino)):
        yield


@pytest.fixture(scope="module")
def lora(pipeline, captioned):
    settings = ["trainer.max_steps=3", "ema.decay=0.9", "sampling.previews=true", "optim.eps=1e-3"]
    settings += ["trainer.activation_checkpointing=true", "sampling.prompts=red"]
    return [*fine_tune(pipeline("qwen_image"), captioned), *settings]


@pytest.fixture(scope="module")
def runs(made_once, tones, lora, device):
    """By rank, the result of each setting."""
    folder = made_once(f"ranks-{device}", lambda folder: launch_all(folder, tones, lora, device))
    plan = json.loads((folder / "plan.json").read_text())
    by_rank = [json.loads(without_crashes((folder / f"rank{r}.json").read_text())) for r in (0, 1)]
    return [
        found | {name: Result(*found[name], folder / name) for name in plan} for found in by_rank
    ]


@pytest.fixture(params=["ddp", "fsdp"])
def on_two(request, runs):
    return lambda recipe, name, rank=0: runs[rank][f"{request.param}/{recipe}/{name}"]


@pytest.fixture
def on_one(cli, tones, device):
    def run(recipe, name, *more, into=None):
        settings = [*overrides(recipe, tones, name), f"trainer.device={device}", *more]
        return cli.train(recipe, *settings, steps=None, into=into)

    return run


def assert_same_step(two, one):
    assert two.status == 0, two.err
    found, expected = (load_file(run.dir / "gradient.safetensors")["all"] for run in (two, one))
    assert relative_error(found, expected) < 1e-5
    for name in ("train/loss", "train/grad_norm"):
        assert two.metrics[0][name] == pytest.approx(one.metrics[0][name], rel=1e-5)


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        ("asr_ctc", "step"),
        ("asr_ctc", "uneven"),
        ("dit", "step"),
        ("dit", "clamped"),
        ("dit", "methods"),
    ],
)
def test_a_step_on_two_ranks_equals_that_on_one(on_two, on_one, recipe, name):
    two, one = on_two(recipe, name), on_one(recipe, name)
    assert_same_step(two, one)
    assert two.summary["clamped_values"] == pytest.approx(one.summary["clamped_values"], rel=0.01)
    assert (one.summary["clamped_values"] > 0) == (name == "clamped")
    assert two.summary["metrics"] == pytest.approx(one.summary["metrics"], rel=1e-3)


def test_freezing_for_the_first_steps_is_as_on_one_rank(on_two, on_one):
    two, one = on_two("dit", "thawed"), on_one("dit", "thawed")
    assert two.metrics[0]["train/grad_norm"] == pytest.approx(
        one.metrics[0]["train/grad_norm"], rel=1e-3
    )
    torch.testing.assert_close(two.weights, one.weights, atol=1e-3, rtol=0)


def test_a_hook_on_one_rank_stops_all_after_the_next_step(on_two):
    assert [on_two("dit", "hook_stops", rank).status for rank in (0, 1)] == [0, 0]
    assert on_two("dit", "hook_stops").summary.items() >= {"step": 2, "stopped": "enough"}.items()


def test_a_new_project_needs_no_code_for_it(cli, on_two, device, tmp_path):
    cli("new", "own", "--dir", ".")
    cli("train", "recipe=own", *SETTINGS["step"], f"trainer.device={device}", "run.dir=run")
    assert_same_step(on_two("own", "step"), Result(0, "", "", tmp_path / "run"))


@pytest.mark.parametrize("name", FINE_TUNING)
def test_a_model_with_frozen_parts_trains_as_on_one_rank(cli, on_two, device, tmp_path, name):
    cli("new", "own", "--dir", ".")
    cli("train", *FINE_TUNING[name], f"trainer.device={device}", "run.dir=run")
    two, one = on_two("own", name), Result(0, "", "", tmp_path / "run")
    assert two.status == 0, two.err
    assert (two.summary["skipped_steps"], len(two.summary["healed"])) == (0, name == "half_base")
    assert two.summary["metrics"] == pytest.approx(one.summary["metrics"], rel=1e-2)


def test_a_rank_without_a_sample_does_not_hang(on_two, on_one):
    assert_same_step(on_two("dit", "lone_sample"), on_one("dit", "lone_sample"))


@pytest.mark.parametrize(
    ("recipe", "name"), [("asr_ctc", "flags_on"), ("dit", "flags_on"), ("dit", "flags_off")]
)
def test_every_module_sees_the_dtypes_that_it_sees_on_one_rank(on_two, on_one, recipe, name):
    runs = on_two(recipe, name), on_one(recipe, name)
    two, one = (json.loads((run.dir / "dtypes.json").read_text()) for run in runs)
    assert two == one
    assert two["blocks.1"] == ["torch.float32" if name == "flags_on" else "torch.float16"] * 2


def test_only_the_main_rank_speaks(on_two):
    assert "2 cpu processes" in on_two("dit", "whole").err.replace("cuda", "cpu")
    assert on_two("dit", "whole", rank=1).out == on_two("dit", "whole", rank=1).err == ""


def test_one_process_opens_the_run_and_counts_the_same_samples(cli, on_two, recipe, tones):
    run = on_two(recipe, "step")
    scored, final = json.loads(cli("eval", run.dir, "--json").out), run.summary["metrics"]
    assert {name: scored[name] for name in final} == pytest.approx(final, rel=1e-5)
    use = ["sample", "--out=s", "--per-class=1"] if recipe == "dit" else ["transcribe"]
    audio = [] if recipe == "dit" else [tones.parent / "0.wav"]
    assert cli(*use, run.dir / "checkpoints/last", *audio).status == 0


def test_a_bad_step_on_one_rank_is_skipped_on_all_and_diagnosed(cli, on_two):
    run = on_two("dit", "bad_rank")
    assert (run.status, run.summary["skipped_steps"]) == (0, 1)
    assert all(tensor.isfinite().all() for tensor in run.state.values())
    assert "the model's input is the first to hold NaN" in run.err
    report = json.loads(cli("diagnose", run.dir, "--json").out)
    assert (report["cause"], report["samples"]) == ("bad_input", run.events[0]["samples"])


def test_the_cure_reaches_all_ranks(on_two):
    summary = on_two("dit", "healed").summary
    assert (summary["skipped_steps"], len(summary["healed"])) == (0, 1)


def test_all_ranks_roll_back(on_two):
    summary = on_two("dit", "rolled_back").summary
    assert (summary["status"], summary["rollbacks"], summary["skipped_steps"]) == ("finished", 1, 2)


def test_all_ranks_make_the_rescue_that_one_would(on_two, on_one):
    two, one = (run("dit", "rescued").summary for run in (on_two, on_one))
    assert [(r["step"], r["lr"]) for r in two["rescues"]] == [
        (r["step"], r["lr"]) for r in one["rescues"]
    ]
    assert (len(two["rescues"]), two["outcome"]) == (1, "learned")
    assert two["metrics"] == pytest.approx(one["metrics"], rel=0.02)


def test_a_signal_to_one_rank_stops_all_and_resuming_is_exact(on_two, device):
    assert on_two("dit", "stopped").summary["step"] == 4
    resumed, whole = on_two("dit", "resumed"), on_two("dit", "whole")
    assert "Resuming after step 4" in resumed.err
    assert whole.summary["loss_scale_overflows"] > 0
    assert resumed.summary["metrics"] == pytest.approx(whole.summary["metrics"], rel=0.02)
    if device == "cpu":
        assert_same(resumed.state, whole.state)
        assert resumed.untimed == whole.untimed


def test_a_checkpoint_from_two_ranks_resumes_on_one(on_two, on_one, tmp_path):
    shutil.copytree(on_two("dit", "stopped").dir, tmp_path / "moved", symlinks=True)
    resumed, whole = on_one("dit", "whole", into="moved"), on_two("dit", "whole")
    assert "Resuming after step 4" in resumed.err
    assert resumed.state.keys() == whole.state.keys()
    assert resumed.summary["metrics"] == pytest.approx(whole.summary["metrics"], rel=0.02)


def test_the_nodes_agree_on_the_folder_of_a_sweep(runs, on_one):
    (sweep,) = runs[0]["sweep"].dir.parent.glob("runs/*")
    one = on_one("asr_ctc", "step")
    for job in "01":
        assert_same_step(Result(0, "", "", sweep / job), one)


def test_a_dead_rank_ends_the_others_and_a_restart_resumes_a_checkpoint_from_one(cli, tones):
    stops = hook("Signal", step=2, name="SIGTERM")
    run = cli.train("dit", "model.depth=1", *stops, steps=9, into="run")
    dies = [*hook("Signal", step=6, name="SIGKILL", rank=1), "checkpoint.every_steps=4"]
    train = ["-m", "steadytrain", "train", "run.dir=run", "trainer.strategy=fsdp", *dies]
    # Rank 0 comes back late, when the address that it left in torchrun's store is a dead one.
    late = [
        "--no-python",
        "sh",
        "-c",
        'sleep $((TORCHELASTIC_RESTART_COUNT * (1 - RANK))); exec "$@"',
    ]
    late += ["late", sys.executable, *train]
    process = torchrun(".", *on_loopback(), "--nproc-per-node=2", "--max-restarts=1", *late)
    output = finished(process)
    assert process.returncode == 0, output
    assert "Resuming after step 2" in output
    assert "Resuming after step 4" in output
    assert run.summary["step"] == 9


def test_restarts_need_a_named_folder(cli, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    assert "Set run.dir" in cli("train", "recipe=dit").err


def test_a_healthy_step_sends_one_message_and_the_ranks_divide_muons_work(on_two, on_one):
    two, one = on_two("dit", "counted"), on_one("dit", "counted")
    first, second, alone = (
        json.loads((run.dir / f"counts{rank}.json").read_text())[1:]  # with rows and headroom
        for run, rank in [(two, 0), (two, 1), (one, 0)]
    )
    assert [(step["_exchange"], step.get("full_tensor")) for step in first] == [(1, None)] * 4
    matrices = [steps[-1]["_orthogonalised"] for steps in (first, second, alone)]
    assert matrices[0] + matrices[1] == matrices[2] < 3 * matrices[1]
    torch.testing.assert_close(two.weights, one.weights, rtol=0, atol=2e-4)
    assert two.metrics[0]["headroom/blocks.2"] == pytest.approx(
        one.metrics[0]["headroom/blocks.2"], rel=0.3
    )


def test_a_network_that_gloo_cannot_use_is_named(cli, monkeypatch):
    def unreachable(*args, **kwargs):
        raise RuntimeError("Gloo connectFullMesh failed with Connection refused")

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(process_group, "_fresh_store", lambda timeout: (None, 0, 2))
    monkeypatch.setattr(torch.distributed, "init_process_group", unreachable)
    run = cli.train("dit")
    assert (run.status, "GLOO_SOCKET_IFNAME" in run.err, "refused" in run.err) == (3, True, True)


def test_a_hook_that_fails_on_one_rank_leaves_the_weights_of_its_step(on_two):
    assert_same(on_two("dit", "hook_fails").state, on_two("dit", "stopped").state)


@pytest.mark.parametrize(
    ("name", "step"),
    [("fails_on_rank_1", 3), ("validation_fails", 8), ("hook_fails", 4), ("row_fails", 3)],
)
def test_an_error_on_one_rank_saves_the_run(on_two, name, step):
    main_rank, other = on_two("dit", name), on_two("dit", name, 1)
    assert (main_rank.status, other.status) == (3, 1)
    assert "On rank 1: LookupError: a bug of mine" in main_rank.err
    assert (main_rank.summary["status"], main_rank.summary["step"]) == ("failed", step)
    assert (main_rank.dir / f"checkpoints/step-{step:08d}").is_dir()
    if step == 8:
        assert_same(main_rank.state, on_two("dit", "whole").state)


@pytest.mark.parametrize("name", ["ddp", "fp16", "collective", "fsdp"])
def test_a_plain_loop_on_two_ranks_agrees_and_equals_that_on_one(runs, name):
    first, second = (rank["plain loops"][name] for rank in runs)
    alone = plain_loops.train(plain_loops.network(), [0, 1])
    assert first == second
    assert first["kinds"] == alone["kinds"]
    bad = {n: kind for n, kind in enumerate(first["kinds"], 1) if kind != "healthy"}
    assert bad == {plain_loops.BAD_STEP: "non_finite", plain_loops.SPIKE_STEP: "spike"}
    assert first["suspects"] == [["micro-batch 0 of rank 1"]] * 2
    assert first["reports"] == ([["bad_input", [2]]] if name in ("ddp", "fp16") else [])
    assert (first["overflows"] > 0) == (name == "fp16")
    for key in ("losses", "weights"):
        assert first[key] == pytest.approx(alone[key], abs=2e-3 if name == "fp16" else 1e-5)


def test_a_plain_loop_is_healed_on_both_ranks_when_one_overflows(runs):
    first, second = (rank["plain loops"]["healed"] for rank in runs)
    assert first == second
    assert first["kinds"] == ["healthy"] * 2
    assert first["healed"] == [ANSWERS["linear_overflow"][2], []]


def test_a_lora_resumed_on_two_ranks_is_that_of_one_process(cli, runs, lora, tmp_path):
    assert cli("train", *lora, "run.dir=alone").status == 0
    expected = load_file(tmp_path / "alone/model.safetensors")
    assert all("lora_" in name for name in expected)
    for strategy in ("ddp", "fsdp"):
        run = runs[0][f"{strategy}/lora"]
        assert run.status == 0 and "Resuming after step 2" in run.err, run.err
        torch.testing.assert_close(run.weights, expected, rtol=1e-3, atol=1e-5)
        assert all("lora_" in name or name.startswith("guard/") for name in run.state)
        assert (run.dir / run.summary["preview"]).is_file()
