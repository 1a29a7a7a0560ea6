"""Objectives and samplers, on Gaussian data, for which the perfect model is known."""

import diffusers
import numpy as np
import pytest
import torch

from helpers import relative_error
from steadytrain.diffusion import DiffusionConfig, SamplingConfig, sample

SPREAD = 0.5


@pytest.fixture(
    params=[
        ("flow", "linear"),
        ("clean", "linear"),
        ("epsilon", "linear"),
        ("v", "linear"),
        ("v", "cosine"),
    ],
    ids=str,
)
def objective(request):
    return DiffusionConfig(objective=request.param[0], betas=request.param[1]).build()


def sample_gaussian(objective, noise, **settings):
    """The data's mean is 1 with the label, and 0 without."""

    def perfect(noised, timesteps, conditioned):
        alpha, sigma = objective.levels(timesteps, noised)
        surprise = (noised - alpha * conditioned) / ((alpha * SPREAD) ** 2 + sigma**2)
        clean = conditioned + alpha * SPREAD**2 * surprise
        return objective.noised_and_target(clean, sigma * surprise, timesteps)[1]

    return sample(perfect, noise, objective, SamplingConfig(**settings))


def test_targets_are_the_published_ones():
    clean, noise, at = torch.randn(2, 3), torch.randn(2, 3), torch.tensor([250.0, 999.0])
    noised, target = DiffusionConfig().build().noised_and_target(clean, noise, at)
    torch.testing.assert_close(noised[0], 0.75 * clean[0] + 0.25 * noise[0])
    torch.testing.assert_close(target, noise - clean)
    epsilon, v = (DiffusionConfig(objective=name).build() for name in ("epsilon", "v"))
    alpha, sigma = v.levels(at, clean)
    assert alpha[1].item() ** 2 == pytest.approx(4.036e-5, rel=1e-3)  # of DDPM's linear schedule
    torch.testing.assert_close(epsilon.noised_and_target(clean, noise, at)[1], noise)
    torch.testing.assert_close(
        v.noised_and_target(clean, noise, at)[1], alpha * noise - sigma * clean
    )


@pytest.mark.parametrize(("timesteps", "share"), [("uniform", 0.46), ("logit_normal", 0.68)])
def test_the_share_of_timesteps_in_the_middle_of_the_path(timesteps, share):
    objective, rng = DiffusionConfig(timesteps=timesteps).build(), np.random.default_rng(0)
    drawn = np.array([objective.draw_timestep(rng) for _ in range(5000)])
    assert np.mean(abs(drawn - 500) < 231) == pytest.approx(share, abs=0.02)


def test_the_target_implies_the_clean_data(objective):
    clean, at = torch.randn(3, 2, 2), torch.tensor([0.0, 400.0, 900.0])
    noised, target = objective.noised_and_target(clean, torch.randn(3, 2, 2), at)
    torch.testing.assert_close(objective.clean_from(noised, target, at), clean, atol=1e-4, rtol=0)


def test_samplers_reach_the_data_and_those_of_second_order_sooner(objective):
    noise = torch.linspace(-2, 2, 9)[:, None]

    def error(sampler, steps):
        found = sample_gaussian(objective, noise, sampler=sampler, steps=steps)
        return (found - (1 + SPREAD * noise)).abs().max()

    assert error("ddim", 1000) < 0.02
    assert error("ode", 100) < 0.02
    assert error("multistep", 100) < 0.02
    assert max(error("ode", 25), error("multistep", 50)) < error("ddim", 50)


def test_the_sde_reaches_the_data_and_forgets_its_start(objective):
    start = torch.randn(4000, 1)
    found = sample_gaussian(objective, start, sampler="sde", steps=400)
    assert [found.mean(), found.std()] == pytest.approx([1, SPREAD], abs=0.03)
    assert abs(torch.cat([start, found], 1).T.corrcoef()[0, 1]) < 0.1


@pytest.mark.parametrize("shift", [0.02, 2.3, 50])
def test_shifted_steps_fall_from_pure_noise_and_reach_the_data(objective, shift):
    plain, shifted = (objective.sampling_timesteps(200, s) for s in (1, shift))
    assert shifted.diff().max() < 0 and plain[0] - 0.01 < shifted[0] <= plain[0]
    assert (shifted.median() > plain.median()) == (shift > 1)
    found = sample_gaussian(
        objective, torch.zeros(1, 1), sampler="multistep", steps=200, shift=shift
    )
    assert found.item() == pytest.approx(1, abs=0.05)


def test_clean_prediction_has_the_loss_of_its_velocity_down_to_the_floor():
    clean, noise, guess = torch.randn(3, 2, 5)
    at = torch.tensor([600.0, 100.0])
    objective = DiffusionConfig(objective="clean", sigma_floor=0.2).build()
    noised, target = objective.noised_and_target(clean, noise, at)
    of_velocity = ((noised - guess) / (at[:, None] / 1000) - (noise - clean)).square()
    expected = of_velocity * torch.tensor([[1], [0.25]])
    torch.testing.assert_close(
        objective.errors(guess, target, at).square(), expected, atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("guidance", [0, 1, 3])
def test_guidance_moves_from_the_unconditional_mean_past_the_conditional(objective, guidance):
    found = sample_gaussian(objective, torch.zeros(1, 1), guidance=guidance, steps=100)
    assert found.item() == pytest.approx(guidance, abs=0.03)


def test_guidance_keeps_to_its_interval():
    unconditioned = []

    def predict(noised, timesteps, conditioned):
        unconditioned.extend([] if conditioned else timesteps.tolist())
        return noised

    config = SamplingConfig(
        sampler="multistep", steps=5, guidance=2, guidance_below=700, guidance_above=300
    )
    sample(predict, torch.ones(1, 1), DiffusionConfig().build(), config)
    assert unconditioned == [600, 400]


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("betas", ["linear", "cosine"])
@pytest.mark.parametrize("name", ["epsilon", "v"])
def test_schedules_and_ddim_agree_with_diffusers(name, betas, limit):
    theirs = diffusers.DDIMScheduler(
        beta_schedule={"linear": "linear", "cosine": "squaredcos_cap_v2"}[betas],
        prediction_type={"epsilon": "epsilon", "v": "v_prediction"}[name],
        timestep_spacing="trailing",
        clip_sample=limit is not None,
    )
    ours = DiffusionConfig(objective=name, betas=betas).build()
    clean, noise, timesteps = torch.randn(1000, 3), torch.randn(1000, 3), torch.arange(1000)
    noised, target = ours.noised_and_target(clean, noise, timesteps.float())
    torch.testing.assert_close(noised, theirs.add_noise(clean, noise, timesteps), atol=2e-5, rtol=0)
    wanted = noise if name == "epsilon" else theirs.get_velocity(clean, noise, timesteps)
    torch.testing.assert_close(target, wanted, atol=2e-5, rtol=0)

    theirs.set_timesteps(20)
    x = noise
    for timestep in theirs.timesteps:
        x = theirs.step(_wavy(x, timestep), timestep, x, use_clipped_model_output=True).prev_sample
    config = SamplingConfig(sampler="ddim", steps=20)
    found = sample(lambda x, t, _: _wavy(x, t[0]), noise, ours, config, limit)
    assert relative_error(found, x) < 1e-4


def test_the_flow_agrees_with_diffusers_euler_steps():
    theirs, noise = diffusers.FlowMatchEulerDiscreteScheduler(), torch.randn(50, 3)
    theirs.set_timesteps(sigmas=np.linspace(1, 0.1, 10))
    x = noise
    for timestep in theirs.timesteps:
        x = theirs.step(_wavy(x, timestep), timestep, x).prev_sample
    config = SamplingConfig(sampler="ddim", steps=10)
    found = sample(lambda x, t, _: _wavy(x, t[0]), noise, DiffusionConfig().build(), config)
    assert relative_error(found, x) < 1e-5


def _wavy(x, timestep):
    return 0.8 * x + 0.3 * (timestep / 300 + x.tanh()).cos()
