"""A user's own @hydra.main script, which hands its config to steadytrain.train."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import yaml
from safetensors.torch import load_file

import steadytrain
from helpers import REPO, assert_same, hook, small
from steadytrain.starter.recipe import Classifier


@pytest.fixture
def script(cli, tones):
    """Copies the shipped example. Returns overrides as plain Hydra needs them."""
    shutil.copytree(REPO / "examples/hydra_app", "my_app")
    return [f"++{text}" for text in [*small("dit", tones)[1:], "trainer.max_steps=4"]]


def run_script(*arguments, status=0):
    """In a process of its own, because Hydra takes over logging."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(REPO / "tests/fixtures")}
    command = [sys.executable, "my_app/train.py", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == status, done.stderr
    return done.stderr


def test_it_trains_in_hydras_folder_as_the_command_does(cli, script):
    run_script(*script, "optim=adamw", "hydra.run.dir=out", "hydra.job.chdir=true")
    command = cli.train("dit", "optim=adamw", "stability.heal=true")
    assert_same(load_file("out/model.safetensors"), command.weights)
    assert Path("out/train.log").read_text().count("Run: ") == 1
    assert cli("eval", "out").status == 0


def test_its_search_is_requeued_by_submitit(script):
    search = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "+seed=range(9)"]
    search += ["hydra/launcher=submitit_local", "+run.dir=search", "hydra.sweep.dir=sweep"]
    run_script(*search, *script, *(f"+{text}" for text in hook("Signal", step=2, name="SIGUSR2")))
    assert "Resuming after step 2" in Path("search/0/train.log").read_text()
    score = yaml.safe_load(Path("search/0/summary.json").read_text())["metrics"]["valid/loss"]
    assert (
        yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())["best_value"] == score
    )


def test_its_sweep_never_reports_another_jobs_run(cli, script):
    cli.train("dit", "stability.heal=true", into="sweep/0")
    refusal = run_script("-m", *script, "optim.lr=0.1", "+run.dir=sweep", status=1)
    assert "optim.lr was 0.005 and is now 0.1" in refusal


def test_a_config_from_the_compose_api(script, tmp_path):
    with hydra.initialize_config_dir(str(tmp_path / "my_app/conf"), version_base="1.3"):
        config = hydra.compose("config", [*script, "+notes=mine"])
        experiment = hydra.compose("config", ["+experiment=fashion_mnist"])
    assert experiment.trainer.max_minutes == 9
    with pytest.raises(steadytrain.InputError, match="Unknown config key 'notes'"):
        steadytrain.train(config)
    run = steadytrain.train(config, "~notes", "trainer.max_steps=1")
    assert (run.dir.parent.name, run.summary["step"]) == ("runs", 1)
    assert run.score == run.summary["metrics"]["valid/loss"]
    assert config.trainer.max_steps == 4


def test_a_plain_mapping_with_a_class(cli):
    run = steadytrain.train({"trainer": {"max_steps": 2}, "run": {"dir": "r"}}, recipe=Classifier)
    assert (run.dir.name, run.summary["step"]) == ("r", 2)
    for arguments, message in [
        ([{"seed": 1}], "has no recipe"),
        (["seed=1", {}], "Only the first"),
    ]:
        with pytest.raises(steadytrain.InputError, match=message):
            steadytrain.train(*arguments)
