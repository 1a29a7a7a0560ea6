"""The DiT's Frechet distance, on a tiny random DINOv2."""

import json
import signal

import numpy as np
import pytest
import scipy.linalg
import torch
import torchvision
from safetensors.torch import save_file

from helpers import CPU
from steadytrain_recipes.dit import frechet
from steadytrain_recipes.dit.frechet import FrechetConfig, Judges
from steadytrain_recipes.dit.inception import Inception

pytestmark = pytest.mark.frechet


@pytest.fixture
def dino(tiny_dino):
    return str(tiny_dino)


def test_the_distance_is_that_of_the_features_gaussians(dino):
    judges, real = Judges(FrechetConfig(features=dino)), torch.rand(50, 1, 8, 8) * 2 - 1
    other = real.flip(-1) * 0.3 + 0.4
    a, b = (
        judges.features(iter(x), CPU)["frechet_distance"].double().numpy() for x in (real, other)
    )
    root = scipy.linalg.sqrtm(np.cov(a.T) @ np.cov(b.T)).real
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(
        np.cov(a.T) + np.cov(b.T) - 2 * root
    )
    assert expected > 0.01

    def distance(generated):
        return judges.compare(iter(real), iter(generated), CPU)["frechet_distance"]

    assert distance(other) == pytest.approx(expected, rel=1e-3)
    assert distance(real) == pytest.approx(0, abs=1e-3)
    assert np.isnan(distance(other / 0))


def test_a_collapsed_model_has_precision_and_no_recall(dino, monkeypatch):
    monkeypatch.setattr(frechet, "Inception", lambda name: torch.nn.Flatten())
    judges = Judges(FrechetConfig(features=dino, inception="any"))
    real = torch.rand(60, 1, 1, 2) * 2 - 1
    found = judges.compare(iter(real), iter(real[:1] + 0.01 * torch.randn(60, 1, 1, 2)), CPU)
    assert found["precision"] > 0.9 and found["recall"] < 0.1 and found["fid"] > 0.3


@pytest.mark.parametrize("classes", [1000, 1008])
def test_inception_loads_both_kinds_of_weights_without_pickle(tmp_path, monkeypatch, classes):
    monkeypatch.setattr(torch, "load", None)
    model = torchvision.models.Inception3(classes, aux_logits=False, init_weights=False).eval()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    inception = Inception(str(tmp_path)).eval()
    assert type(inception.model).__module__.startswith("torch_fidelity") == (classes == 1008)
    assert inception.model.Conv2d_1a_3x3.conv.weight.equal(model.Conv2d_1a_3x3.conv.weight)
    with torch.no_grad():
        assert inception(torch.rand(1, 1, 8, 8)).shape == (1, 2048)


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

    monkeypatch.setattr(Judges, "compare", signalled)
    run = cli.train(
        "dit", f"frechet.features={dino}", "frechet.at_validation=true", "data.valid_share=0.1"
    )
    assert run.summary["status"] == "interrupted" and not went_on
