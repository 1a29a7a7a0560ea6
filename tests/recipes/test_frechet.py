"""The DiT's Frechet distance, on a tiny random DINOv2."""

import json
import signal

import numpy as np
import pytest
import scipy.linalg
import torch
import transformers

from helpers import CPU
from steadytrain_recipes.dit.frechet import FrechetDistance

pytestmark = pytest.mark.frechet


@pytest.fixture
def dino(cli):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 56}
    config = transformers.Dinov2Config(**sizes, initializer_range=0.3)
    transformers.Dinov2Model(config).save_pretrained("dino")
    return "dino"


@torch.no_grad()
def test_the_distance_is_that_of_the_features_gaussians(dino):
    distance, real = FrechetDistance(dino), torch.rand(40, 1, 8, 8) * 2 - 1
    other = real.flip(-1) * 0.3 + 0.4
    a, b = (distance._metric.inception(images).double().numpy() for images in (real, other))
    root = scipy.linalg.sqrtm(np.cov(a.T) @ np.cov(b.T)).real
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(
        np.cov(a.T) + np.cov(b.T) - 2 * root
    )
    assert expected > 0.01
    assert distance.between(iter(real), iter(other), CPU) == pytest.approx(expected, rel=1e-3)
    assert distance.between(iter(real), iter(real), CPU) == pytest.approx(0, abs=1e-3)


def test_eval_gives_it_and_validation_does_if_asked(cli, dino):
    plain = cli.train(
        "dit", f"frechet.features={dino}", "frechet.samples=100", "data.valid_share=0.1"
    )
    assert "valid/frechet_distance" not in plain.summary["metrics"]
    found = json.loads(cli("eval", plain.dir, "--json").out)
    assert found["valid/frechet_distance"] > 0 and found["valid/frechet_samples"] == 100
    asked = cli.train(
        "dit",
        f"frechet.features={dino}",
        "frechet.samples=100",
        "data.valid_share=0.1",
        "frechet.at_validation=true",
    )
    assert asked.summary["metrics"] == pytest.approx(found)

    few = cli("eval", plain.dir, "frechet.samples=20", "--json")
    assert "frechet" not in few.out and "it needs 100 images" in few.err
    offline = cli("eval", plain.dir, "frechet.features=./gone")
    assert offline.status == 0 and "There is no Frechet distance" in offline.err
    assert cli.train("dit", "frechet.features=./gone", "frechet.at_validation=true").status == 2


def test_a_signal_does_not_wait_for_it(cli, dino, monkeypatch):
    went_on = []

    def signalled(*arguments):
        signal.raise_signal(signal.SIGTERM)
        went_on.append(True)

    monkeypatch.setattr(FrechetDistance, "between", signalled)
    run = cli.train(
        "dit", f"frechet.features={dino}", "frechet.at_validation=true", "data.valid_share=0.1"
    )
    assert run.summary["status"] == "interrupted" and not went_on
