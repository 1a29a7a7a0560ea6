"""A transducer can be written from the public parts, with a loss that refuses extra padding."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import steadytrain
from new_recipes import Transducer
from steadytrain.testing import check_recipe


class Centred(Transducer):
    def losses(self, model, batch):
        losses = super().losses(model, batch)
        scale = batch["samples"].float().mean() / 1e4 if model.training else 1
        return replace(losses, values=losses.values * scale)


def test_it_keeps_the_contract(cli, tones):
    assert check_recipe(f"data.train={tones}", "optim.lr=1e-2", recipe=Transducer) is None


def test_a_statistic_of_the_batch_is_still_found(cli, tones):
    with pytest.raises(AssertionError, match="depends on the others"):
        check_recipe(f"data.train={tones}", "optim.lr=1e-2", recipe=Centred)


def test_it_learns_and_exports_a_graph_for_each_part(cli, tones):
    settings = [f"data.train={tones}", "data.valid_share=0.2", "data.batch_seconds=8"]
    settings += ["optim.lr=1e-2", "trainer.max_steps=100", "run.dir=run"]
    wer = steadytrain.train(*settings, recipe=Transducer).score
    assert wer < 0.4
    assert "Next: steadytrain eval" in cli("train", "run.dir=run").out  # it has no `transcribe`

    assert cli("export", "run", "--out", "out", "--format", "onnx").status == 0
    assert {file.name for file in Path("out").glob("*.onnx")} == {"predictor.onnx", "joiner.onnx"}
    assert json.loads(Path("out/tokens.json").read_text())[:2] == ["", " do"]
    scores = [
        steadytrain.load(folder, f"data.test={tones}").evaluate()["test"].metrics["test/wer"]
        for folder in ("run", "out")
    ]
    assert scores[0] == scores[1]
    with pytest.raises(steadytrain.InputError, match=r"predictor\.onnx cannot take"):
        steadytrain.load("out").model.predictor(torch.ones(2))
