"""Faults that leave a step finite: in `diagnose`, in the guard's first step, and in a run."""

import copy
import json
import logging
import math
import random

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import faults
from families import FAMILIES
from faults import WIDTH, Apply, Around, mean_square, rows
from helpers import assert_same, hook
from steadytrain import InputError, Stability, StepGuard, diagnose, stabilize
from steadytrain.nn import DiTBlock

INNER = ["part.inner.weight", "part.inner.bias"]


def around(function, **others):
    return Around(Apply(function, inner=nn.Linear(WIDTH, WIDTH), **others))


def zeroed(layer):
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize(
    ("function", "evidence"),
    [
        (lambda x, inner: x + inner(x).detach(), "detach()"),
        (lambda x, inner: x + torch.no_grad()(inner)(x), "torch.no_grad()"),
        (lambda x, inner: x + checkpoint(inner, x.detach(), use_reentrant=True), "use_reentrant"),
        (lambda x, inner: x + inner(x).round(), "all zero"),
        (lambda x, inner: x + inner(x).clamp(min=50) / 50, "all zero"),
        (lambda x, inner: x, "does not call"),
    ],
)
def test_parameters_with_no_gradient_are_named_with_the_reason(function, evidence, dropout):
    model = nn.Sequential(around(function), nn.Dropout(dropout))
    report = diagnose(model, mean_square, rows())
    assert (report.cause, report.parameters) == ("no_gradient", [f"0.{name}" for name in INNER])
    assert evidence in report.explanation + report.advice
    assert (report.cure, report.samples, report.replays <= 5) == ([], [], True)


def test_two_zero_layers_in_a_row_are_named_and_one_is_not():
    def lora(first):
        second = zeroed(nn.Linear(4, WIDTH, bias=False))
        return Around(Apply(lambda x, a, b: x + b(a(x)), a=first, b=second))

    assert diagnose(lora(nn.Linear(WIDTH, 4, bias=False)), mean_square, rows()).cause is None
    dead = diagnose(lora(zeroed(nn.Linear(WIDTH, 4, bias=False))), mean_square, rows())
    assert dead.parameters == ["part.a.weight", "part.b.weight"]


def test_a_chain_of_zero_initialisations_is_healthy_and_left_as_it_was():
    block = DiTBlock(WIDTH, 2, WIDTH, Stability())
    model = Around(Apply(lambda x, block: block(x, x.mean(1)), block=block))
    zeroed(model.head)
    before = copy.deepcopy(model.state_dict())
    assert diagnose(model, mean_square, rows(), "bf16").cause is None
    assert_same(model.state_dict(), before)


class Skipping(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.layers = how, nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(12))
        self.null = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        x = torch.where(torch.rand(len(x), 1, 1) < 0.001, self.null, x)
        chosen = x.mean((0, 1))[:12].topk(2).indices if self.how == "experts" else range(12)
        for number, layer in enumerate(self.layers):
            is_dropped = self.training and random.random() < 0.5
            if self.how == "stochastic depth":
                x = x + layer(x) * (not is_dropped)
            elif number in chosen and not (is_dropped and self.how == "LayerDrop"):
                x = x + layer(x)
        return x


@pytest.mark.parametrize("how", ["LayerDrop", "stochastic depth", "experts"])
def test_layers_that_this_step_happens_to_skip_are_healthy(how):
    random.seed(0)
    assert diagnose(Around(Skipping(how)), mean_square, rows()).cause is None


def test_other_batches_and_the_optimizer_say_what_should_learn():
    def loss_fn(model, batch):
        return model[batch["task"]](batch["x"]).square().mean()

    model = nn.ModuleDict({task: nn.Linear(WIDTH, 1) for task in "ab"})
    a, b = ({"task": task, "x": rows()} for task in "ab")
    assert diagnose(model, loss_fn, a).parameters == ["b.weight", "b.bias"]
    assert diagnose(model, loss_fn, a, more_batches=[b]).cause is None
    only_a = torch.optim.SGD(model["a"].parameters(), 0.1)
    assert diagnose(model, loss_fn, a, optimizer=only_a).cause is None
    with pytest.raises(InputError, match="holds none of the model's"):
        diagnose(model["b"], loss_fn, a, optimizer=only_a)


def test_gradients_that_are_all_zero_only_in_fp16_ask_for_a_loss_scale():
    def loss_fn(model, batch):
        return 1e-8 * mean_square(model, batch)

    report = diagnose(Around(nn.Tanh()), loss_fn, rows(), "fp16")
    assert (report.cause, "loss scale" in report.advice) == ("fp16_underflow", True)
    assert diagnose(Around(nn.Tanh()), loss_fn, rows(), "fp16", loss_scale=2**24).cause is None


@pytest.mark.parametrize(
    ("activation", "cause"),
    [
        (lambda x: x, "unnormalised_input"),
        (lambda x: x.softmax(-1), "unnormalised_input"),
        (lambda x: x.log_softmax(0), "unnormalised_input"),
        (lambda x: x.log_softmax(-1), None),
        (lambda x: x.log_softmax(-1).index_fill(0, torch.tensor([4]), 0), None),  # padding
    ],
)
def test_ctc_needs_log_probabilities(activation, cause):
    def loss_fn(model, batch):
        scores = activation(model(batch).transpose(0, 1))
        return functional.ctc_loss(scores, torch.tensor([[1, 2]] * 6), [4] * 6, [2] * 6)

    assert diagnose(Around(nn.Tanh()), loss_fn, rows()).cause == cause


class MasterAdamW(torch.optim.AdamW):
    def __init__(self, parameters, lr):
        self.weights = list(parameters)
        self.masters = [weight.detach().float() for weight in self.weights]
        super().__init__(self.weights, lr)
        self.exact = torch.optim.AdamW(self.masters, lr)

    def step(self):
        for weight, master in zip(self.weights, self.masters, strict=True):
            master.grad = None if weight.grad is None else weight.grad.float()
        self.exact.step()
        for weight, master in zip(self.weights, self.masters, strict=True):
            weight.data.copy_(master)


@pytest.mark.parametrize(
    ("dtype", "build", "cause"),
    [
        (torch.bfloat16, lambda p: torch.optim.AdamW(p, 1e-4), "update_rounds_away"),
        (torch.bfloat16, lambda p: torch.optim.SGD(p, 1e-3), "update_rounds_away"),
        (torch.float16, lambda p: torch.optim.AdamW(p, 1e-3), "update_overflow"),
        (torch.float16, lambda p: torch.optim.AdamW(p, 1e-3, fused=True), None),
        (torch.float32, lambda p: torch.optim.SGD(p, 3e38), "update_overflow"),
        (torch.bfloat16, lambda p: torch.optim.AdamW(p, 2e-2), None),
        (torch.bfloat16, lambda p: MasterAdamW(p, 1e-4), None),
        (torch.float32, lambda p: torch.optim.AdamW(p, 1e-6), None),
    ],
)
def test_one_update_is_tried_on_a_copy(dtype, build, cause):
    model = Around(nn.LayerNorm(WIDTH)).to(dtype)
    optimizer, calls = build(model.parameters()), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    torch.optim.lr_scheduler.LinearLR(optimizer, 1e-6)  # a warm-up is no fault
    before = copy.deepcopy([model.state_dict(), optimizer.param_groups[0]["lr"]])
    scale = 1e3 if dtype == torch.float32 else 1e-2
    step = model, lambda m, b: scale * mean_square(m, b), rows().to(dtype)
    report = diagnose(*step, optimizer=optimizer)
    assert (report.cause, report.could_not_run) == (cause, []), report
    assert ("fp32 master weights" in report.advice) == (bool(cause) and dtype != torch.float32)
    assert_same([model.state_dict(), optimizer.param_groups[0]["lr"]], before)
    assert not (optimizer.state or calls)


def test_every_silent_fault_of_a_step_is_named():
    model = around(lambda x, inner: x).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
    report = diagnose(model, mean_square, rows(), "bf16", optimizer=optimizer)
    assert (report.cause, report.also[0].split(":")[0]) == ("no_gradient", "update_rounds_away")


@pytest.mark.parametrize("how", ["weights", "own autocast"])
def test_the_precision_is_that_of_the_dtypes_seen(how):
    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.float16, enabled=how == "own autocast"):
            return mean_square(model, batch)

    fault, dtype = faults.linear_overflow(), torch.float16 if how == "weights" else torch.float32
    fault.model.part.project.weight.data.clamp_(-6e4, 6e4)
    model, batch = fault.model.to(dtype), fault.batch.to(dtype)
    report = diagnose(model, loss_fn, batch)
    assert (report.cause, report.origin.module) == ("fp16_overflow", "part.project")
    assert not loss_fn(model, batch).isfinite()
    stabilize(model, report.cure)
    assert loss_fn(model, batch).isfinite()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_learning_rate_is_blamed_only_for_weights_that_train(is_frozen):
    fault = faults.linear_overflow()
    fault.model.part.requires_grad_(not is_frozen)
    report = diagnose(fault.model, fault.loss_fn, fault.batch, "fp16")
    assert ("learning rate" in report.advice) == (not is_frozen)
    fault.model.part.project.weight.data[0, 0] = math.nan
    assert ("frozen" in diagnose(fault.model, fault.loss_fn, fault.batch).advice) == is_frozen


def flux_loss(model, batch):
    return (model(**batch).sample.float() - batch["hidden_states"]).square().mean()


def flux_steps(planted, heal=False, dtype=torch.float16, **doctor):
    family, calls = FAMILIES["flux"], []
    model = family.planted(planted).to(dtype)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["to_q", "to_v"]))
    off = {"fp32_residual": False, "fp32_modulation": False, "fp32_norm": False}
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    precision = "fp16" if dtype == torch.float16 else "fp32"
    guard = StepGuard(model, optimizer, precision, Stability(**off, heal=heal), doctor=doctor)
    batch = family.inputs()
    verdicts = [guard.step(lambda *step: calls.append(1) or flux_loss(*step), batch) for _ in "ab"]
    return verdicts, len(calls) - 2


def test_a_clipped_stream_is_found_in_the_first_step_and_healed(caplog):
    (exact, _), _ = flux_steps("stream", dtype=torch.float32)
    (unchecked, _), replays = flux_steps("stream", check_first_batch=False)
    assert (unchecked.report, replays) == (None, 0)
    assert unchecked.loss != pytest.approx(exact.loss, rel=0.004)
    with caplog.at_level(logging.WARNING):
        (warned, later), _ = flux_steps("stream")
    assert (warned.updated, warned.loss, later.report) == (True, unchecked.loss, None)
    assert warned.cure == ["stability.fp32_residual=true"]
    assert "stability.fp32_residual=true" in caplog.text
    (healed, _), _ = flux_steps("stream", heal=True)
    assert (healed.healed, healed.loss) == (warned.cure, pytest.approx(exact.loss, rel=0.001))


def test_a_healthy_first_step_takes_few_replays():
    (first, _), replays = flux_steps(None)
    assert (first.report, 0 < replays <= 5) == (None, True)


def test_a_resumed_guard_does_not_check_again():
    model = around(lambda x, inner: x)
    guards = [StepGuard(model, torch.optim.SGD(model.parameters(), 0.1)) for _ in "ab"]
    assert guards[0].step(mean_square, rows()).report.parameters == INNER
    guards[1].load_state_dict(guards[0].state_dict())
    assert guards[1].step(mean_square, rows()).report is None


def test_a_run_and_check_model_name_a_silent_fault(cli, recipe):
    fault = hook("Detach", module="blocks.1.attention")
    run = cli.train(recipe, *fault)
    assert (run.status, "silent fault" in run.err) == (0, True)
    assert "blocks.1.attention.qkv.weight" in (run.dir / "report.html").read_text()
    stored = json.loads(cli("diagnose", run.dir, "--json").out)
    checked = json.loads(cli("check", "--model", "--json", *cli.small(recipe), *fault).out)
    assert stored["parameters"] == checked["parameters"] != []
    unchecked = cli.train(recipe, *fault, "doctor.check_first_batch=false")
    assert "silent fault" not in unchecked.err
    assert_same(unchecked.weights, run.weights)


@pytest.mark.parametrize("name", ["asr_ctc", "dit", "speech_dit"])
def test_the_shipped_models_pass_the_check(cli, name):
    scale = ["trainer.precision=fp16", "trainer.loss_scale.initial=1e7"]
    result = cli("check", "--model", *cli.small(name), *scale)
    assert (result.status, result.out.startswith("The step is healthy")) == (0, True), result.out
    assert not (cli._folder / "runs").exists()
