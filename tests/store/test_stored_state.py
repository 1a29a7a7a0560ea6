"""What a run has stored means the same later, elsewhere, and after changes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import steadytrain
from helpers import REPO, arpa, assert_same, hook, needs_flashlight, read_rows, write_manifest
from steadytrain.optim import OptimizerConfig
from steadytrain.store.weights import Weights


def linked(run):
    return [(run.dir / "checkpoints" / name).resolve().name for name in ("best", "last")]


def test_links_that_were_copied_as_folders_move_on(cli):
    shutil.copytree(cli.train("dit").dir, "copy")
    Path("copy/checkpoints/best/notes.txt").write_text("mine")
    assert linked(cli.train("dit", steps=8, into="copy")) == ["step-00000008"] * 2
    assert [path.parent.name for path in Path("copy").rglob("notes.txt")] == ["best-copy-1"]


@pytest.mark.parametrize("change", ["path", "content", "move"])
def test_scores_on_other_data_do_not_compete(cli, tones, tmp_path, change):
    rows = read_rows(tones)
    write_manifest(tmp_path / "v.jsonl", rows[:5])
    cli.train("asr_ctc", "data.valid=v.jsonl", "scoring.metric=loss", steps=20, into="run")
    valid = write_manifest(
        tmp_path / ("v.jsonl" if change == "content" else "w.jsonl"),
        rows[:5] if change == "move" else rows[5:10],
    )
    worse = [
        *hook("Wreck", step=21, factor=-3),
        "run.accept_data_change=true",
        "scoring.metric=loss",
    ]
    run = cli.train("asr_ctc", f"data.valid={valid}", *worse, steps=21, into="run")
    best = 20 if change == "move" else 21
    assert (run.summary["best_step"], linked(run)[0]) == (best, f"step-{best:08d}")


def test_nor_do_scores_on_other_files_with_the_same_names(cli):
    for shade, name in enumerate(["clean", "noisy"]):
        Path(name, "0").mkdir(parents=True)
        Image.new("L", (8, 8), shade).save(f"{name}/0/a.png")
    cli.train("dit", "data.valid=clean", into="run")
    run = cli.train("dit", "data.valid=noisy", "run.accept_data_change=true", steps=5, into="run")
    assert "no longer compete for best, because the validation data has changed" in run.err


def test_so_too_for_a_run_of_the_first_release(cli):
    shutil.copytree(REPO / "tests/released/0.1.0/dit", "run", symlinks=True)
    other = ["data.split_seed=1", "run.accept_data_change=true", "trainer.max_steps=7"]
    assert "no longer compete" in cli("train", "run.dir=run", *other).err


def test_a_rollback_finds_the_best_checkpoint_that_it_restores(cli, monkeypatch):
    scores = iter([5, 2, 3, 1, 4, 4, 4])  # best at step 2, then at 6, which is rolled back
    monkeypatch.setattr("steadytrain_recipes.dit.Dit.monitor", "mine")
    monkeypatch.setattr(
        "steadytrain_recipes.dit.Dit.score", lambda *_: steadytrain.Scores({"mine": next(scores)})
    )
    cadence = ["trainer.validate_every=2", "checkpoint.every_steps=2", "checkpoint.keep=1"]
    fault = [
        *hook("Wreck", step=6, factor=1e20),
        "stability.max_bad_steps=1",
        "doctor.enabled=false",
    ]
    run = cli.train("dit", *cadence, *fault, "ema.decay=0.9", steps=8)
    assert (run.summary["rollbacks"], run.summary["best_step"]) == (1, 2)
    assert linked(run)[0] == "step-00000002"


def test_an_added_removed_or_reordered_key_is_a_change(cli):
    replaced = "text.replace={x:y,y:z}"
    cli.train("asr_ctc", replaced, into="run")
    for done, message in [
        (cli("eval", "run", "text.replace.do=re"), "text.replace.do was null and is now re"),
        (cli("train", "run.dir=run", "~text.replace.x"), "text.replace.x was y and is now null"),
        (cli.train("asr_ctc", into="run"), "text.replace.x was y"),
        (cli.train("asr_ctc", "text.replace={y:z,x:y}", into="run"), "in the order"),
    ]:
        assert done.status == 2
        assert message in done.err


def test_a_key_that_an_old_run_lacks_had_its_default(cli):
    shutil.copytree(REPO / "tests/released/0.1.0/asr_ctc", "run", symlinks=True)
    assert "not those of this config" not in cli("train", "run.dir=run").err
    assert "data.encoding was null" in cli("train", "run.dir=run", "data.encoding=gbk").err


class Adaptive(torch.optim.Optimizer):
    """It keeps state in each place where some optimizer does."""

    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        group["size"].mul_(0.9)
        group["sum"] = group.get("sum", 0) + group["weight_decay"]
        self.state["calls"] = self.state.get("calls", 0) + 1
        rate = group["lr"] * group["size"] * (1 + group["sum"]) * group["count"]
        for parameter in group["params"]:
            parameter.data -= rate / self.state["calls"] ** 2 * group["squash"](parameter.grad)


class AdaptiveConfig(OptimizerConfig):
    def build(self, model):
        settings = {"lr": self.lr, "weight_decay": self.weight_decay, "squash": torch.sign}
        return [Adaptive(model.parameters(), settings | {"count": 0, "size": torch.ones(())})]


def test_state_outside_the_parameters_is_resumed_and_settings_are_not(cli):
    own = ["optim=adamw", "~optim.betas", "~optim.eps", f"optim._target_={__name__}.AdaptiveConfig"]
    own += ["checkpoint.every_steps=3", "optim.weight_decay=0.01"]
    whole = cli.train("dit", *own, steps=6)
    cli.train("dit", *own, *hook("Crash", step=5), steps=6, into="run")
    shutil.copytree("run", "decayed", symlinks=True)
    assert_same(cli.train("dit", *own, steps=6, into="run").weights, whole.weights)
    cli.train("dit", *own, "optim.weight_decay=1", steps=6, into="decayed")
    state = json.loads(Path("decayed/checkpoints/last/state.json").read_text())
    assert state["optimizer_shared"]["0"]["groups"][0]["sum"] == pytest.approx(3.03)


def test_a_run_under_a_path_that_looks_like_an_interpolation(cli, tones, tmp_path, monkeypatch):
    (home := tmp_path / "a\\${b}").mkdir()
    shutil.copy(tones, home)
    monkeypatch.chdir(home)
    assert cli.train("asr_ctc", "data.train=train.jsonl", "run.dir=run${seed}").status == 0
    monkeypatch.chdir(tmp_path)
    assert cli("eval", home / "run0", f"data.test={home}/train.jsonl").status == 0
    resumed = cli(
        "train", f"run.dir={home}/run0", "trainer.max_steps=5", "optim.lr=${optim.weight_decay}"
    )
    assert "optim.lr was 0.005 and is now 0.15" in resumed.err
    assert resumed.status == 0


def test_a_stored_config_reads_no_environment_variable(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKEN", "hunter2")
    weights = Weights.load(REPO / "tests/released/0.1.0/dit/model.safetensors")
    weights.config["frechet"] = {"features": "${oc.env:TOKEN}"}
    weights.config["wandb"]["name"] = "${oc.env:TOKEN}"
    weights.save(tmp_path)
    assert cli("export", "model.safetensors", "--out", "out").status == 0
    assert not any(b"hunter2" in file.read_bytes() for file in Path("out").iterdir())
    assert steadytrain.load("out").config.frechet.features == "${oc.env:TOKEN}"


@needs_flashlight
def test_an_export_brings_its_language_model(cli, other_tones):
    Path("words.arpa").write_text(arpa(["do", "re"], ["do re"]))
    run = cli.train(
        "asr_ctc", "decoding.lm=words.arpa", f"data.test={other_tones}", "scoring.metric=loss"
    )
    assert cli("export", run.dir, "--out", "out").status == 0
    Path("words.arpa").unlink()
    assert cli("export", "out", "--out", "again").status == 0
    assert (
        json.loads(cli("eval", "again", other_tones, "--json").out)["test/wer"]
        == run.summary["metrics"]["test/wer"]
    )
    other = cli("eval", "out", other_tones, "decoding.lm=other/words.arpa")
    assert "There is no language model" in other.err
    assert "Set decoding.lm to where it is" in cli("eval", run.dir).err
    resumed = cli("train", f"run.dir={run.dir}", "decoding.lm=null", "trainer.max_steps=5")
    assert "no longer compete for best, because decoding.lm" in resumed.err
