"""What happens to a step, tested by feeding numbers to the policy."""

import json
import math

import numpy as np
import pytest

from steadytrain import Action, Stability, StepKind
from steadytrain.guard.policy import Policy

NAN = math.nan


class Fed:
    """A policy that counts its own steps, and has checkpoints unless told otherwise."""

    def __init__(self, intact=True, **flags):
        self.policy, self.step, self.saved = (
            Policy(Stability(**{"spike_factor": 10} | flags)),
            0,
            {},
        )
        self.intact = intact
        if intact is not None:
            self.policy.allow_rollbacks(has_start=True)

    def __call__(self, loss=1.0, norm=1.0, **facts):
        self.step += 1
        verdict = self.policy.decide(self.step, loss, norm, **facts)
        if verdict.action is Action.ROLL_BACK and not self.intact:
            self.policy.forget_checkpoint(verdict.rollback_to)
            return self(loss, norm, **facts)
        if verdict.action is Action.ROLL_BACK:
            self.step = verdict.rollback_to
            self.policy.note_rollback(self.saved[self.step], self.step)
        return verdict

    def healthy(self, count, checkpoint_every=10):
        for _ in range(count):
            assert self().kind is StepKind.HEALTHY
            if self.step % checkpoint_every == 0:
                self.policy.note_checkpoint(self.step)
                self.saved[self.step] = stored(self.policy)
        return self

    def until_not(self, action, *numbers, **facts):
        verdicts = (self(*numbers, **facts) for _ in range(100))
        return next(verdict for verdict in verdicts if verdict.action is not action)


def stored(policy):
    return json.loads(json.dumps(policy.state_dict(), allow_nan=False))


def noisy(count):
    return np.random.default_rng(0).lognormal(0, 0.4, (count, 2)).tolist()


@pytest.mark.parametrize(
    ("numbers", "facts", "kind"),
    [
        ((NAN, 1), {}, StepKind.NON_FINITE),
        ((1, math.inf), {}, StepKind.NON_FINITE),
        ((1, 1), {"fault": "a buffer"}, StepKind.NON_FINITE),
        ((1, 1), {"update_is_safe": False}, StepKind.UNSAFE_UPDATE),
        ((None, 0), {}, StepKind.EMPTY),
        ((300, 1), {}, StepKind.SPIKE),
    ],
)
def test_each_kind_of_bad_step_is_skipped_and_the_next_is_not(numbers, facts, kind):
    fed = Fed().healthy(15)
    verdict = fed(*numbers, **facts)
    assert (verdict.kind, verdict.action, verdict.updated) == (kind, Action.SKIP, False)
    assert verdict.reason
    assert fed().updated


def test_spikes_are_told_from_noise_and_the_range_survives_nan_and_storage():
    fed, copy = Fed(max_bad_steps=999), Fed()
    assert all(fed(*pair).updated for pair in noisy(2000))
    assert not any(fed(NAN, math.inf).updated for _ in range(200))
    copy.policy.load_state_dict(stored(fed.policy))
    for each in (fed, copy):
        assert "gradient norm is 1e+30" in each(1, 1e30).reason
        assert "gradient norm is 30" in each(1, 30).reason  # the outlier has not widened the range
        assert "loss is 30" in each(30, 1).reason


def test_spike_factor():
    assert Fed(spike_factor=None).healthy(15)(1e9, 1e9).kind is StepKind.HEALTHY
    assert Fed(spike_factor=50).healthy(15)(1, 30).kind is StepKind.HEALTHY
    assert Fed().healthy(5)(1, 1e9).kind is StepKind.HEALTHY  # there is no range yet
    verdict = Fed().healthy(15)(30, 1e9)
    assert (verdict.kind, verdict.updated, verdict.max_norm) == (StepKind.SPIKE, True, 10)


def test_a_sample_whose_huge_loss_recurs_is_learnt_also_after_a_resume():
    fed, resumed = Fed().healthy(15), Fed()
    assert not fed(1e4, 1e4, worst_sample="rare").updated
    resumed.policy.load_state_dict(stored(fed.policy))
    assert not resumed(1e4, 1e4, worst_sample="another").updated
    again = resumed(1e4, 1e4, worst_sample="rare")
    assert (again.updated, again.max_norm) == (True, 10)


def test_a_hard_batch_after_the_loss_has_neared_zero_is_no_spike():
    fed = Fed()
    assert all(fed(value, value).updated for value in np.geomspace(3, 1e-5, 500))
    assert fed(5, 5).kind is StepKind.HEALTHY


def test_a_lasting_change_becomes_the_new_range():
    fed = Fed().healthy(100)
    kinds = [fed(1, 100).kind for _ in range(130)]
    assert set(kinds[:10]) == {StepKind.SPIKE} and set(kinds[30:]) == {StepKind.HEALTHY}


@pytest.mark.parametrize("offset", [0, -1, -50])
def test_a_falling_noisy_loss_has_not_diverged_whatever_its_sign(offset):
    fed = Fed(spike_factor=None)
    losses = [offset + 3 * 0.99**step + 0.1 * pair[0] for step, pair in enumerate(noisy(2000))]
    assert {fed(loss).kind for loss in losses} == {StepKind.HEALTHY}
    assert StepKind.DIVERGED in {fed(offset + 100).kind for _ in range(15)}


def test_a_fine_tunes_small_and_skewed_loss_has_not_diverged():
    fed = Fed(spike_factor=None)
    losses = [*np.geomspace(1.5, 0.1, 10), *np.random.default_rng(0).lognormal(-4, 1.5, 1000)]
    assert {fed(loss).kind for loss in losses} == {StepKind.HEALTHY}
    assert StepKind.DIVERGED in {fed(1.5).kind for _ in range(15)}


@pytest.mark.parametrize("flag", ["on_bad_step", "inf_check"])
def test_raise_stops_at_the_first_bad_step_and_not_at_a_spike(flag):
    fed = Fed(**{flag: "raise"}).healthy(15)
    assert fed(999, 99).action is Action.SKIP
    verdict = fed(NAN)
    assert verdict.action is Action.STOP
    assert f"Stopped at step 17 (stability.{flag}=raise)" in str(verdict.error())


def test_only_bad_steps_in_a_row_count_and_a_stop_renews_the_allowance():
    fed = Fed(max_bad_steps=3)
    losses = [NAN, NAN, 1, NAN, NAN, NAN, NAN]
    assert [fed(loss).action for loss in losses] == [
        *("skip", "skip", "update", "skip", "skip", "stop", "skip")
    ]


@pytest.mark.parametrize(("loss", "goes_on"), [(NAN, Action.SKIP), (3, Action.UPDATE)])
def test_a_rollback_goes_to_a_checkpoint_that_has_made_a_healthy_update(loss, goes_on):
    fed = Fed().healthy(40)  # the checkpoint of step 40 may hold the damage
    verdict = fed.until_not(goes_on, loss)
    assert (verdict.action, verdict.rollback_to) == (Action.ROLL_BACK, 30)
    assert fed().kind is StepKind.HEALTHY


@pytest.mark.parametrize(("loss", "goes_on"), [(NAN, Action.SKIP), (3, Action.UPDATE)])
def test_rollbacks_are_bounded_also_over_a_resume(loss, goes_on):
    fed = Fed(max_rollbacks=2).healthy(35)
    for _ in range(2):
        assert fed.until_not(goes_on, loss).action is Action.ROLL_BACK
        fed.healthy(5)
    resumed = Fed(max_rollbacks=2)
    resumed.policy.load_state_dict(stored(fed.policy))
    verdict = resumed.until_not(goes_on, loss)
    assert verdict.action is Action.STOP
    assert ("max_rollbacks=2" if loss == 3 else "max_bad_steps=10") in str(verdict.error())


@pytest.mark.parametrize("setting", [{"intact": False}, {"intact": None}, {"max_rollbacks": 0}])
def test_with_no_rollback_bad_steps_stop_and_divergence_only_warns(setting):
    assert Fed(**setting).healthy(35).until_not(Action.SKIP, NAN).action is Action.STOP
    fed = Fed(**setting).healthy(35)
    verdicts = [fed(3) for _ in range(60)]
    assert all(verdict.updated for verdict in verdicts)
    assert [verdict.kind for verdict in verdicts].count(StepKind.DIVERGED) == 1


def test_a_fault_that_has_a_cure_is_not_rolled_back():
    assert Fed().healthy(35).until_not(Action.SKIP, NAN, has_cure=True).action is Action.STOP


def test_a_high_loss_on_good_weights_is_taken_for_a_change_of_the_data():
    fed = Fed().healthy(35)
    assert fed.until_not(Action.UPDATE, 3).action is Action.ROLL_BACK
    assert {fed(3).kind for _ in range(100)} == {StepKind.HEALTHY}
