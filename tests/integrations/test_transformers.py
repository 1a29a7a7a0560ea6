import json
import math

import pytest
import torch
import transformers
from torch import nn

from host_jobs import Network, incidents, rows, run, spoil
from hosts import Job, fresh_accelerate, in_transformers
from steadytrain import InputError, Stability
from steadytrain.integrations.transformers import guard_trainer


@pytest.fixture(autouse=True)
def _fresh():
    with fresh_accelerate():
        yield


def trainer(folder, data=None, model=None, kind=transformers.Trainer, **settings):
    usual = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "num_train_epochs": 1}
    usual |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(str(folder), **usual | settings)
    return kind(model or Network(), arguments, train_dataset=data or rows(steps=4))


def is_finite(model):
    return all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("workers", [0, 1])
def test_shuffled_samples_are_named_by_their_index_in_the_dataset(tmp_path, caplog, workers):
    class Peeking(transformers.TrainerCallback):
        def on_epoch_end(self, *args, train_dataloader, **kwargs):
            assert next(iter(train_dataloader)).keys() == {"x", "y", "root"}

    data = rows(steps=4)
    for index in (5, 30):
        data[index]["x"] = torch.full([4], math.nan)
    host = trainer(tmp_path, data, dataloader_num_workers=workers)
    host.add_callback(Peeking())
    guard_trainer(host, incidents=tmp_path / "incidents")
    host.train()
    (report,) = incidents(tmp_path)
    names = {"train_dataset[5]", "train_dataset[30]"}
    assert {*report["files"], *report.get("later_files", [])} == names
    assert all(name in caplog.text for name in names)


@pytest.mark.parametrize("restores_callbacks", [False, True])
def test_a_run_resumed_within_an_epoch_ends_as_an_unbroken_one(tmp_path, restores_callbacks):
    def train(name, resume=None):
        data = rows(steps=4)
        for index in (5, 11, 30):
            data[index]["x"] = torch.full([4], math.nan)
        settings = {"save_steps": 1, "restore_callback_states_from_checkpoint": restores_callbacks}
        host = trainer(tmp_path / name, data, **settings)
        guard = guard_trainer(host, incidents=tmp_path / name / "incidents")
        host.train(resume)
        state = json.loads((tmp_path / name / "checkpoint-4/trainer_state.json").read_text())
        assert state["stateful_callbacks"]["StepGuardState"]["guard"]["counts"] == guard.counts
        return host.model.state_dict(), guard.counts

    whole, resumed = train("whole"), train("resumed", str(tmp_path / "whole/checkpoint-1"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert incidents(tmp_path / "resumed")[0]["files"][0][14:-1] in ("5", "11", "30")


def test_the_log_shows_a_nan_and_the_loss_of_a_healed_step(tmp_path):
    spoil(data := rows(steps=3), "nan", 2)
    settings = {"gain": 1e5, "lr": 1e-9, "loss_scale": 64.0, "data": data}
    hidden = run("transformers", tmp_path / "a", guarded=False, precision="fp16", **settings)[1]
    exact = run("transformers", tmp_path / "b", guarded=False, **settings)[1]
    healing = {"precision": "fp16", "stability": Stability(heal=True)}
    shown = run("transformers", tmp_path / "c", **healing, **settings)[1]
    assert [row["loss"] for row in hidden.logs[:2]] == [0, 0]
    assert shown.logs[0]["loss"] == pytest.approx(exact.logs[0]["loss"], rel=0.01)
    assert math.isnan(shown.logs[1]["loss"]) and math.isnan(shown.logs[1]["grad_norm"])
    assert shown.logs[-1]["guard/skipped_steps"] == 1


def test_a_seq2seq_trainer_with_label_smoothing_and_checkpointing(tmp_path):
    """Its loss pops the labels from the batch, and divides by the step's count of tokens."""

    def train(name, guarded, corrupt):
        torch.manual_seed(0)
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=16, decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(config)
        model.gradient_checkpointing_enable()
        tokens = torch.randint(1, 16, (24, 5))
        data = [
            {"inputs_embeds": torch.randn(5, 8), "labels": t, "decoder_input_ids": t.roll(1)}
            for t in tokens
        ]
        if corrupt:
            data[13]["inputs_embeds"][0, 0] = math.nan
        job = Job(model, data, tmp_path / name, accumulate=2, precision="bf16", guarded=guarded)
        in_transformers(job, transformers.Seq2SeqTrainer, label_smoothing_factor=0.1)
        return model

    plain, guarded = train("a", False, False), train("b", True, False)
    torch.testing.assert_close(guarded.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert not is_finite(train("c", False, True))
    assert is_finite(train("d", True, True))
    (report,) = incidents(tmp_path / "d")
    assert (report["samples"], report["files"]) == ([5], ["train_dataset[13]"])


def test_a_subclass_that_runs_backward_itself_is_guarded(tmp_path):
    class Own(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := model(**inputs)["loss"] / 2).backward()
            return loss.detach()

    spoil(data := rows(steps=4), "root", 1)
    guard = guard_trainer(
        host := trainer(tmp_path, data, kind=Own), incidents=tmp_path / "incidents"
    )
    host.train()
    assert (guard.counts["skipped_steps"], is_finite(host.model)) == (1, True)
    assert incidents(tmp_path)[0]["files"] == ["train_dataset[2]"]


def test_a_bad_gradient_outside_the_optimizer_cannot_spread_through_clipping(tmp_path):
    class WithExtra(Network):
        def __init__(self):
            super().__init__()
            self.extra = nn.Parameter(torch.ones(()))

        def forward(self, x, y, root):
            loss = super().forward(x, y, torch.ones_like(root))["loss"]
            return {"loss": loss + (root * self.extra).sqrt().mean()}

    def stays_finite(guarded):
        spoil(data := rows(steps=2), "root", 1)
        host = trainer(tmp_path, data, WithExtra())
        host.optimizer = torch.optim.SGD(host.model.head.parameters(), 0.1)
        if guarded:
            guard_trainer(host)
        host.train()
        return is_finite(host.model)

    assert (stays_finite(False), stays_finite(True)) == (False, True)


def test_each_run_of_a_model_init_has_a_fresh_guard(tmp_path):
    spoil(data := rows(steps=2), "nan", 1)
    host = trainer(tmp_path, data)
    host.model_init, guard = lambda: Network(), guard_trainer(host)
    for _ in range(2):
        host.train()
        assert (guard.counts["skipped_steps"], is_finite(host.model)) == (1, True)
    assert not {"training_step", "log", "get_batch_samples"} & vars(host).keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda host: setattr(host, "is_deepspeed_enabled", True), "DeepSpeed"),
        (lambda host: setattr(host, "is_fsdp_enabled", True), "FSDP"),
        (lambda host: setattr(host.args, "_n_gpu", 2), "DataParallel.*torchrun"),
        (lambda host: host.model.half(), r"in fp16.*stem\.0\.weight"),
        (guard_trainer, "guarded already"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_before_any_step(tmp_path, change, message):
    change(host := trainer(tmp_path))
    with pytest.raises(InputError, match=message):
        guard_trainer(host)
        host.train()
    assert host.state.global_step == 0


def test_an_optimizer_that_steps_during_backward_is_refused(tmp_path):
    guard_trainer(host := trainer(tmp_path))
    host.optimizer = transformers.trainer_pt_utils.LayerWiseDummyOptimizer({})
    with pytest.raises(InputError, match="layer-wise optimizer"):
        host.train()
