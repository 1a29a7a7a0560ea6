import copy
import json
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator, DistributedType
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import default_collate

from host_jobs import Network, rows, spoil
from hosts import fresh_accelerate
from steadytrain import Action, Guards, InputError, Stability, StepGuard, StepKind
from steadytrain.integrations.accelerate import step_guard


@pytest.fixture(autouse=True)
def _fresh():
    with fresh_accelerate():
        yield


def loss_fn(model, batch):
    return model(**batch)["loss"]


def batches(data):
    return [default_collate(data[start : start + 4]) for start in range(0, len(data), 4)]


def prepared(model=None, **settings):
    accelerator, model = Accelerator(cpu=True, **settings), model or Network()
    trained = [p for p in model.parameters() if p.requires_grad]
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(trained, 1e-3))


def test_verdicts_follow_accelerates_accumulation():
    accelerator, model, optimizer = prepared(gradient_accumulation_steps=2)
    guard, seen = step_guard(accelerator, model, optimizer), []
    spoil(data := rows(steps=3), "nan", 2)
    for batch in batches(data):
        with accelerator.accumulate(model):
            verdict = guard.step(loss_fn, batch)
        seen.append((verdict.step, verdict.action, accelerator.optimizer_step_was_skipped))
        assert (verdict.kind is StepKind.UNFINISHED) == (not accelerator.sync_gradients)
    assert isinstance(guard, StepGuard)
    assert [step for step, _, _ in seen] == [1, 1, 2, 2, 3, 3]
    assert {action for _, action, _ in seen[::2]} == {Action.ACCUMULATE}
    assert seen[1::2] == [(1, "update", False), (2, "skip", True), (3, "update", False)]


@pytest.mark.parametrize("how", ["without the context", "accumulate"])
def test_other_ways_to_accumulate_give_the_same_weights(how):
    def train(how):
        accelerator, model, optimizer = prepared(gradient_accumulation_steps=2)
        guard, data = step_guard(accelerator, model, optimizer), batches(rows(steps=2))
        for pair in (data[:2], data[2:]):
            if how == "accumulate":
                guard.accumulate(loss_fn, pair)
            for batch in pair if how == "without the context" else ():
                guard.step(loss_fn, batch)
            for batch in pair if how == "usual" else ():
                with accelerator.accumulate(model):
                    guard.step(loss_fn, batch)
        return model.state_dict()

    torch.testing.assert_close(train(how), train("usual"), rtol=0, atol=0)


def test_each_micro_batch_is_replayed_with_its_own_loss_and_unchanged_batch():
    def destructive(model, batch):
        batch["root"].sub_(1)  # twice would make the root's argument negative
        return model(batch.pop("x"), **batch)["loss"]

    accelerator, model, optimizer = prepared(gradient_accumulation_steps=2)
    guard, (first, second) = step_guard(accelerator, model, optimizer), batches(rows(steps=1))
    first["root"] = torch.tensor([1.5, 1.0, 1.5, 1.5])
    guard.step(destructive, first)
    report = guard.step(loss_fn, second).report
    assert (report.cause, report.origin.phase, report.samples) == (
        "undefined_operation",
        "backward",
        [1],
    )


@pytest.mark.parametrize("how", ["weights", "inside", "outside"])
def test_fp16_that_accelerate_does_not_know_of_is_healed(how):
    model = Network(gain=1e5)
    if how == "weights":
        model.stem.half().requires_grad_(False)
        model.wide.half().requires_grad_(False)
        model.head.register_forward_pre_hook(lambda _, args: args[0].float())

    def loss(model, batch):
        if how != "inside":
            return loss_fn(model, batch | {"x": batch["x"].to(model.wide.weight.dtype)})
        with torch.autocast("cpu", torch.float16):
            return loss_fn(model, batch)

    guard = step_guard(*prepared(model), Stability(heal=True))
    with torch.autocast("cpu", torch.float16, enabled=how == "outside"):
        verdict = guard.step(loss, batches(rows())[0])
    assert (verdict.updated, verdict.report.cause) == (True, "fp16_overflow")
    assert verdict.report.loss_scale is None  # this loop has none, so the proof uses none


def test_flags_sit_inside_accelerates_autocast_and_outlive_unwrapping():
    accelerator, model, optimizer = prepared(nn.Linear(2, 2), mixed_precision="bf16")
    inputs, usual = torch.randn(8, 2), copy.deepcopy(model)
    step_guard(accelerator, model, optimizer, Stability(fp32_modules=["*"]))
    exact = nn.functional.linear(inputs, model.weight, model.bias)
    assert not torch.equal(usual(inputs), exact)
    assert torch.equal(model(inputs), exact)
    twin = copy.deepcopy(model).requires_grad_(False)
    twin.bias += 1
    assert torch.allclose(twin(inputs), exact + 1)
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    with torch.autocast("cpu"):
        assert torch.equal(model(inputs), exact)
    Guards.of(model).remove()
    assert torch.equal(model(inputs), exact)  # Accelerate's autocast is gone


def test_two_guards_keep_their_own_state_as_json(tmp_path):
    accelerator = Accelerator(cpu=True)
    models = [Network(), Network()]
    parts = [accelerator.prepare(m, torch.optim.SGD(m.parameters(), 0.1)) for m in models]
    guards = [step_guard(accelerator, *part) for part in parts]
    spoil(data := rows(), "nan", 1)
    guards[1].step(loss_fn, batches(data)[0])
    accelerator.save_state(tmp_path)
    stored = [json.loads((tmp_path / f"step_guard{n}.json").read_text()) for n in ("", "_1")]
    assert [state["counts"]["skipped_steps"] for state in stored] == [0, 1]


def test_counts_do_not_move_the_step_of_wandb():
    accelerator, model, optimizer = prepared()
    calls = []
    accelerator.trackers = [SimpleNamespace(name="wandb", log=lambda _, **how: calls.append(how))]
    step_guard(accelerator, model, optimizer).step(loss_fn, batches(rows())[0])
    assert calls == [{"commit": False}]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("distributed_type", DistributedType.DEEPSPEED, "DeepSpeed"),
        ("distributed_type", DistributedType.FSDP, "FSDP"),
        ("distributed_type", DistributedType.MEGATRON_LM, "Megatron"),
        ("mixed_precision", "fp8", "fp8"),
        ("parallelism_config", SimpleNamespace(tp_enabled=True), "tensor parallelism"),
        ("num_processes", 2, "without unwrapping"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(monkeypatch, key, value, message):
    parts = prepared()
    monkeypatch.setattr(Accelerator, key, value, raising=False)  # older versions lack one
    with pytest.raises(InputError, match=message):
        step_guard(*parts)


def test_an_optimizer_that_was_not_prepared_is_refused():
    accelerator, model, optimizer = prepared()
    with pytest.raises(InputError, match=r"optimizer that accelerator\.prepare returned"):
        step_guard(accelerator, model, optimizer.optimizer)


def test_a_checkpoint_between_micro_batches_has_no_spoiled_buffers(tmp_path):
    accelerator, model, optimizer = prepared(gradient_accumulation_steps=2)
    guard = step_guard(accelerator, model, optimizer)
    spoil(data := rows(steps=1), "nan", 1)
    guard.step(loss_fn, batches(data)[0])
    accelerator.save_state(tmp_path)
    assert load_file(tmp_path / "model.safetensors")["stem.1.running_mean"].isfinite().all()
    assert guard.step(loss_fn, batches(data)[1]).report.samples == [2]
