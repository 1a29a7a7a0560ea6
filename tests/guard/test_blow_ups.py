"""The evidence of a blow-up, and what the policy does about it, tested by feeding numbers."""

import json
import math

import numpy as np
import pytest

from steadytrain import Action, Stability, StepKind
from steadytrain.guard.blow_ups import Rates
from steadytrain.guard.policy import Policy


def verdicts(losses, sizes=lambda step: 1, heal=True, every=None, matrices=8, lr=0.1, **flags):
    """Those that are not of a healthy step, up to the first rollback. It resumes at every step."""
    state, found = None, []
    for step, loss in enumerate(losses, 1):
        policy = Policy(Stability(heal=heal, spike_factor=None, **flags))
        policy.allow_rollbacks(has_start=heal)
        if state:
            policy.load_state_dict(json.loads(state))
        norms, rates = [sizes(step)] * matrices, Rates(lr, lr)
        blow_up = policy.watch(step, loss, math.isfinite(loss), norms, rates)
        verdict = policy.decide(step, loss, 1.0, blow_up=blow_up)
        found += [verdict] * (verdict.kind is not StepKind.HEALTHY)
        if verdict.action is Action.ROLL_BACK:
            break
        if every and step % every == 0:
            policy.note_checkpoint(step)
        state = json.dumps(policy.state_dict(), allow_nan=False)
    return found, policy.blow_ups


def doubling_at(start):
    return lambda step: 2 ** np.clip((step - start) / 20, 0, 1).item()


PLATEAU = [18.0, 9.0] + [3.0] * 200
FALLING = np.geomspace(3, 0.1, 200).tolist()


def test_a_plateau_is_a_blow_up_only_after_the_weights_have_jumped():
    assert verdicts(PLATEAU)[0] == []
    assert verdicts(PLATEAU, lambda step: 1.005**step)[0] == []
    (rescue,), _ = verdicts(PLATEAU, doubling_at(1))
    assert (rescue.action, rescue.rollback_to, rescue.is_rescue) == (Action.ROLL_BACK, 0, True)
    assert 0.003 <= rescue.lr_to_try <= 0.03
    assert "stalled" in rescue.reason


def test_weights_that_grow_while_the_loss_falls_or_in_a_shallow_model_are_healthy():
    assert verdicts(FALLING, doubling_at(1))[0] == []
    assert verdicts(PLATEAU, doubling_at(1), matrices=3)[0] == []


@pytest.mark.parametrize("setting", [{"heal": False}, {"max_rollbacks": 0}])
def test_without_a_rescue_it_is_advice_given_once_until_the_run_recovers(setting):
    (advice,), watch = verdicts(PLATEAU, doubling_at(1), **setting)
    assert (advice.kind, advice.updated, advice.lr_to_try < 0.1) == (StepKind.DIVERGED, True, True)
    assert watch.standing
    assert not verdicts(PLATEAU + [0.5] * 25, doubling_at(1), **setting)[1].standing


def test_a_bad_step_after_a_jump_is_rescued_at_once_even_if_it_would_stop_the_run():
    losses = [2.0] * 14 + [math.nan]
    (rescue,), _ = verdicts(losses, doubling_at(1), on_bad_step="raise")
    assert (rescue.step, rescue.action, rescue.limit) == (15, Action.ROLL_BACK, "")
    (stop,), _ = verdicts(losses, doubling_at(1), heal=False, on_bad_step="raise")
    assert f"learning rate of {rescue.lr_to_try}" in str(stop.error())
    assert verdicts(losses)[0][0].action is Action.SKIP


def test_a_late_rescue_returns_to_a_checkpoint_from_before_the_jump():
    (rescue,), _ = verdicts([1.0] * 400, doubling_at(200), every=10)
    assert 140 <= rescue.rollback_to <= 200


def test_pretrained_weights_that_the_first_updates_ruin():
    (rescue,), _ = verdicts([0.3, 0.5, *np.linspace(6, 5, 60).tolist()])
    assert (rescue.rollback_to, rescue.lr_to_try) == (0, 0.01)


@pytest.mark.parametrize("spread", [0.1, 0.5, 1.0])
def test_a_noisy_fine_tune_has_neither_blown_up_nor_improved(spread):
    for seed in range(10):
        found, watch = verdicts(np.random.default_rng(seed).lognormal(0, spread, 55).tolist())
        assert (found, watch.has_improved()) == ([], False)
    assert verdicts(FALLING)[1].has_improved()


def test_a_rate_of_zero_is_not_lowered():
    (found,), _ = verdicts(PLATEAU, doubling_at(1), lr=0)
    assert (found.updated, found.lr_to_try) == (True, None)
