"""run.init_from, and the averaging of the best checkpoints."""

import json

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import steadytrain
from helpers import assert_same, hook, read_rows, write_manifest


def test_a_new_word_gets_a_row_after_those_of_the_source(cli, tones, tmp_path):
    first = cli.train("asr_ctc")
    rows = [row | {"text": row["text"].replace("do", "ut")} for row in read_rows(tones)]
    renamed = write_manifest(tmp_path / "renamed.jsonl", rows)
    second = cli.train(
        "asr_ctc", f"run.init_from={first.dir}", f"data.train={renamed}", "optim.lr=0"
    )

    assert_same(second.weights["output.weight"][:5], first.weights["output.weight"])
    assert_same(second.weights["output.weight"][5], first.weights["output.weight"].mean(0))
    assert_same(
        second.weights["blocks.0.attention.qkv.weight"],
        first.weights["blocks.0.attention.qkv.weight"],
    )
    assert "Partly loaded: output.weight (5 of 6 rows)" in second.err
    (listing,) = json.loads((second.dir / "launches.json").read_text())["launches"][0][
        "warm_starts"
    ]
    assert {*listing["loaded"], *listing["partly"]} == set(first.weights)


def test_new_classes_and_a_deeper_model(cli, tmp_path):
    for name in ("7", "cat"):
        (tmp_path / "pictures" / name).mkdir(parents=True)
        for number in range(4):
            Image.new("L", (8, 8), 40 * number).save(tmp_path / f"pictures/{name}/{number}.png")
    first = cli.train("dit")
    settings = ["data.train=pictures", "model.depth=3", "optim.lr=0"]
    second = cli.train("dit", f"run.init_from={first.dir}/checkpoints/last", *settings)
    assert_same(second.weights["label.weight"][[1, 2]], first.weights["label.weight"][[7, 10]])
    assert "Skipped, and new: blocks.2.modulation.project.weight (absent)" in second.err
    assert "model.depth was 2 and is now 3" in second.err


def test_weights_that_do_not_fit_are_refused_and_a_resumed_run_needs_none(cli, tmp_path):
    first = cli.train("dit")
    wider = cli.train("dit", f"run.init_from={first.dir}", "model.width=64")
    assert wider.status == 2 and "model.width was 32 and is now 64" in wider.err
    second = cli.train("dit", f"run.init_from={first.dir}")
    first.dir.rename(tmp_path / "gone")
    assert cli("train", f"run.dir={second.dir}", "trainer.max_steps=6").status == 0


def test_the_final_weights_are_the_mean_of_the_best_checkpoints(cli, recipe):
    settings = ["checkpoint.average_best=3", "checkpoint.keep=1", "trainer.validate_every=2"]
    settings += ["scoring.metric=loss"] * (recipe == "asr_ctc")  # it writes nothing so early
    run = cli.train(recipe, *settings, steps=12)
    ranked = sorted(run.metrics, key=lambda row: row["valid/loss"])
    steps = sorted(row["step"] for row in ranked[:3])
    assert run.summary["averaged_steps"] == steps
    parts = [load_file(run.dir / f"checkpoints/step-{s:08d}/model.safetensors") for s in steps]
    mean = {name: sum(part[name] for part in parts) / 3 for name in parts[0]}
    torch.testing.assert_close(run.weights, mean)
    scored = json.loads(cli("eval", run.dir, "--json").out)
    assert scored["valid/loss"] == pytest.approx(run.summary["metrics"]["valid/loss"])

    stop = hook("Signal", step=7, name="SIGUSR1")
    assert cli.train(recipe, *settings, *stop, steps=12, into="halves").summary["step"] < 12
    assert_same(cli.train(recipe, *settings, steps=12, into="halves").weights, run.weights)
    assert steadytrain.load(run.dir).config.checkpoint.average_best == 3
