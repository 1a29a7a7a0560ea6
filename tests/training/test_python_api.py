"""steadytrain.train."""

import logging
import sys

import hydra
import numpy as np
import pytest
from safetensors.torch import load_file

import steadytrain
from helpers import assert_same, hook, small
from steadytrain.starter.recipe import Classifier
from steadytrain_recipes.dit import Dit


class DoubledDit(Dit):
    def losses(self, model, batch):
        return steadytrain.Losses(2 * super().losses(model, batch).values)


def test_it_trains_as_the_command_does_and_resumes_after_an_interrupt(cli, tones):
    settings = [*small("dit", tones), "trainer.max_steps=4", "run.dir=run"]
    with pytest.raises(KeyboardInterrupt, match="The run is saved"):
        steadytrain.train(*settings, *hook("Signal", step=2, name="SIGINT"))
    run, command = steadytrain.train(*settings), cli.train("dit")
    assert_same(load_file(run.dir / "model.safetensors"), command.weights)
    assert run.summary["metrics"] == command.summary["metrics"]
    assert [row["step"] for row in run.history] == [4]
    assert "Resuming after step" in (run.dir / "train.log").read_text()


def test_a_class_takes_the_settings_of_a_shipped_recipe(cli, tones):
    settings = [*small("dit", tones)[1:], "trainer.max_steps=1"]
    plain = steadytrain.train(*settings, recipe="dit").history[0]
    doubled = steadytrain.train("recipe=dit", *settings, recipe=DoubledDit).history[0]
    assert doubled["train/loss"] == pytest.approx(2 * plain["train/loss"])


def test_a_notebooks_class_needs_no_yaml_and_can_move_to_a_module(cli, monkeypatch, capsys):
    cell = type("Mine", (Classifier,), {"__module__": "__main__"})
    with monkeypatch.context() as notebook:
        notebook.setattr(sys.modules["__main__"], "Mine", cell, raising=False)
        notebook.setattr(logging.getLogger(), "handlers", [])
        run = steadytrain.train("trainer.max_steps=2", "optim=muon", recipe=cell)
        assert capsys.readouterr().err.count("step 2/2  valid/") == 1
        assert type(steadytrain.load(run.dir).recipe) is cell
    assert run.dir.name.startswith("Mine-")
    assert "add recipe._target_=my_module.Mine" in cli("eval", run.dir).err
    moved = "recipe._target_=steadytrain.starter.recipe.Classifier"
    assert "valid/accuracy" in cli("eval", run.dir, moved).out


class Accurate(Classifier):
    monitor, higher_is_better = "accuracy", True


class KeepsAnArray(Classifier):
    def build_model(self):
        self.assets["mean"] = np.zeros(2)
        return super().build_model()


def test_the_best_checkpoint_can_be_the_highest_and_hydra_may_be_in_use(cli, tmp_path):
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        run = steadytrain.train("trainer.max_steps=20", "trainer.validate_every=4", recipe=Accurate)
        assert hydra.compose(overrides=["+mine=1"]).mine == 1
    accuracy = {row["step"]: row["valid/accuracy"] for row in run.history}
    assert accuracy[run.summary["best_step"]] == max(accuracy.values()) > min(accuracy.values())


def test_mistakes_are_raised(cli, tones):
    class Local(Classifier):
        pass

    for overrides, recipe, message in [
        (["optim.lrr=1"], "dit", "Did you mean 'optim.lr'"),
        ([Classifier], None, "a class as recipe="),
        ([], dict, "subclass of steadytrain.Recipe"),
        ([], Local, "at the top level"),
        (["trainer.max_steps=1"], KeepsAnArray, "assets/mean is an array"),
        ([], Classifier, "set trainer.max_steps"),
    ]:
        with pytest.raises(steadytrain.InputError, match=message):
            steadytrain.train(*overrides, recipe=recipe)
    dies = [*hook("LargeGates"), "trainer.precision=fp16", "stability=none"]
    with pytest.raises(steadytrain.TrainingError) as failure:
        steadytrain.train(*small("dit", tones), *dies, "stability.on_bad_step=raise")
    assert "stability.fp32_modulation=true" in failure.value.cure
