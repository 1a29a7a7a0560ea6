"""A checkpoint of 0.1.0, which stored the guard's state in six parts, loses none of it."""

import json

import torch

from helpers import REPO
from steadytrain import StepGuard
from steadytrain.store import migrations

STATE = REPO / "tests/released/0.1.0/dit/checkpoints/step-00000006/state.json"


def test_counts_cures_budgets_and_the_loss_scale_carry_over():
    old = json.loads(STATE.read_text())
    old["ledger"]["counts"] |= {"rollbacks": 2, "skipped_steps": 5}
    old["ledger"] |= {"window": {"loss": [1.5, 2]}, "unreadable": ["a.png is empty"]}
    old["clinic"]["healed"] = [{"step": 3, "cure": ["stability.fp32_modules=[0]"]}]
    old["loss_scale"]["value"], old["recovery"] = 256.0, {"bad_in_a_row": 4, "steps": [2, 6]}
    new = migrations.state(old)
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    guard = StepGuard(model, torch.optim.SGD(model.parameters()), "fp16")
    guard.load_state_dict(new["guard"])
    state = guard.state_dict()
    assert state.pop("has_checked") and not state["policy"].pop("blow_ups")["standing"]
    spikes = state["policy"]["spikes"]
    assert (spikes.pop("first_norm"), spikes.pop("suspects")) == (None, [])
    assert state == new["guard"]
    assert (guard.counts, guard.cures) == (old["ledger"]["counts"], old["clinic"]["healed"])
    assert (guard.loss_scale, guard.stability.fp32_modules) == (256, ["0"])
    policy = {name: old[name] for name in ("spikes", "divergence")} | old["recovery"]
    assert state["policy"] == policy | {"rollbacks": 2}
    assert new["recorder"]["window"] == old["ledger"]["window"]
    assert new["unreadable"] == {"problems": ["a.png is empty"]}
    assert migrations.state(new) == new
