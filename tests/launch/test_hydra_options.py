"""Hydra's own keys, groups, options and interpolations, in a single run."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig

import steadytrain
from helpers import hook, small, write_files

CALLBACK = """
from pathlib import Path
from hydra.experimental.callback import Callback

class Note(Callback):
    def on_job_end(self, config, job_return, **kwargs):
        Path("score").write_text(f"{job_return.return_value}")
"""


@pytest.fixture
def train(cli, tones):
    def train(*arguments, status=0):
        done = cli("train", *small("dit", tones), "trainer.max_steps=2", *arguments)
        assert done.status == status, done.err
        return done

    return train


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def test_hydra_run_dir_places_a_run_unless_run_dir_does(cli, train, tmp_path):
    train("hydra.run.dir=my runs/é,${seed}", "seed=3")
    train("hydra.run.dir=unused", "run.dir=given")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["given", "my runs"]
    shutil.move("my runs/é,3", "moved")
    assert "Resuming after step 2" in cli("train", "hydra.run.dir=moved", "trainer.max_steps=3").err
    assert summary("moved")["step"] == 3


def test_python_places_a_run_as_the_command_does(cli, tones, tmp_path):
    settings = [*small("dit", tones), "trainer.max_steps=1"]
    assert steadytrain.train(*settings, "hydra.run.dir=a/${recipe.name}").dir == tmp_path / "a/dit"
    with pytest.raises(steadytrain.InputError, match="runs one job"):
        steadytrain.train("hparams_search=dit")


@pytest.mark.parametrize("command", ["train", "check"])
def test_an_experiments_hydra_section_and_hydra_interpolations(cli, train, tmp_path, command):
    experiment = """
        hydra:
          job: {name: mine, env_set: {SEED_FOR_TEST: "7"}}
          run: {dir: "out/${hydra.job.name}-${hydra:runtime.choices.experiment}"}
        wandb: {name: "${hydra:runtime.output_dir} ${hydra:runtime.choices.optim}"}
        seed: ${oc.env:SEED_FOR_TEST,0}
    """
    write_files({"own/experiment/first.yaml": experiment})
    if command == "check":
        assert cli("check", "recipe=dit", "+experiment=first", "-cd", "own").status == 0
        return
    train("+experiment=first", "-cd", "own")
    stored = yaml.safe_load(Path("out/mine-first/config.yaml").read_text())
    assert (stored["wandb"]["name"], stored["seed"]) == (f"{tmp_path}/out/mine-first muon", 7)


def test_run_dir_may_follow_hydras(train, tmp_path):
    train("run.dir=${hydra:runtime.output_dir}/inner", "hydra.run.dir=outer")
    train("run.dir=by/${hydra:job.name}")
    assert summary("outer/inner")["step"] == summary("by/steadytrain")["step"] == 2


def test_chdir_keeps_typed_paths_and_hydras_files_can_be_asked_for(cli, tones):
    shutil.copy(tones, "here.jsonl")
    settings = ["hydra.job.chdir=true", "hydra.output_subdir=.hydra", "data.train=here.jsonl"]
    run = cli.train("asr_ctc", *settings, steps=1)
    assert run.status == 0, run.err
    assert "data.train=here.jsonl" in yaml.safe_load(
        (run.dir / ".hydra/overrides.yaml").read_text()
    )
    assert "Report: run1/report.html" in run.out


def test_a_callback_gets_the_monitored_metric(train):
    write_files({"notes.py": CALLBACK})
    train("+hydra.callbacks.note._target_=notes.Note", "run.dir=run")
    assert float(Path("score").read_text()) == summary("run")["metrics"]["valid/loss"]
    assert "nowhere.Note" in train("+hydra.callbacks.note._target_=nowhere.Note", status=2).err


def test_hydras_logging_can_be_chosen_and_its_state_is_restored(train):
    root = logging.getLogger()
    before = root.handlers[:], root.level
    shown = train("hydra/job_logging=default", "run.dir=run")
    assert shown.out.count("[INFO] - Run:") == 1 and "Run:" not in shown.err
    assert "Run:" in Path("run/steadytrain.log").read_text()
    assert (root.handlers, root.level) == before
    assert not (GlobalHydra.instance().is_initialized() or HydraConfig.initialized())


def test_a_primary_config_of_ones_own(cli):
    write_files(
        {
            "own/small.yaml": "defaults: [config, {override recipe: dit}, _self_]\nseed: 5",
            "own/config.yaml": "defaults: [{recipe: dit}, _self_]\nseed: 6",
            "own/optim/muon.yaml": "_target_: steadytrain.optim.MuonConfig\nmomentum: 0.5",
            "other/small.yaml": "defaults: [config, {override recipe: dit}, _self_]\nseed: 5",
            "extra/stability/loose.yaml": "clip_norm: 9",
        }
    )

    def shown(*arguments):
        done = cli("train", *arguments, "--cfg", "job")
        assert done.status == 0, done.err
        config = yaml.safe_load(done.out)
        return config["seed"], config["optim"]["momentum"], config["stability"]["clip_norm"]

    assert shown("--config-name", "small", "--config-dir", "other") == (5, 0.95, 1)
    assert shown("--config-path", "own") == (6, 0.5, 1)
    assert shown("-cp", "own", "-cn", "small.yaml", "stability=none") == (5, 0.5, 1)
    assert shown("recipe=dit", "hydra.searchpath=[extra]", "stability=loose") == (0, 0.95, 9)
    assert cli("check", "-cp", "own").status == 0


def test_a_runs_stored_config_is_a_primary_config(cli):
    run = cli.train("dit", "seed=4")
    assert cli("train", "--config-path", run.dir, "run.dir=again").status == 0
    assert summary("again")["metrics"] == run.summary["metrics"]


def test_a_stored_run_takes_a_preset_from_the_config_path(cli):
    write_files({"own/stability/loose.yaml": "clip_norm: 9"})
    run = cli.train("dit", steps=1)
    shown = cli("train", f"run.dir={run.dir}", "-cp", "own", "stability=loose", "-c", "job")
    assert yaml.safe_load(shown.out)["stability"]["clip_norm"] == 9


def test_cfg(cli, train, tmp_path):
    assert train("--cfg", "job", "--resolve").out == train("--cfg", "job").out
    assert train("-c", "job", "-p", "optim.lr").out == "0.005\n"
    assert yaml.safe_load(train("--cfg", "job").out)["run"]["dir"] is None
    assert train("-c", "job", "--package", "ema").out.startswith("# @package ema\ndecay: auto")
    both = yaml.safe_load(train("--cfg", "all", "hydra.run.dir=a/${seed}").out)
    assert (both["hydra"]["run"]["dir"], both["seed"]) == ("a/${seed}", 0)
    resolved = yaml.safe_load(train("-c", "hydra", "--resolve", "hydra.run.dir=a/${seed}").out)
    assert (list(resolved), resolved["hydra"]["run"]["dir"]) == (["hydra"], "a/0")
    slurm = cli("train", "hydra/launcher=submitit_slurm", "-c", "hydra", "-p", "hydra.launcher")
    assert yaml.safe_load(slurm.out)["max_num_timeout"] == 100
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["--info"], "JoblibLauncher"),
        (["--info", "searchpath"], "pkg://hydra.conf"),
        (["recipe=dit", "optim=adamw", "ema.decay=0.9", "-i", "defaults"], "optim/adamw"),
        (["experiment=an4", "data.root=é[1]", "--info", "defaults-tree"], "data: an4"),
        (["hparams_search=dit", "--info", "config"], "hydra/sweeper/optuna"),
    ],
)
def test_info(cli, tmp_path, arguments, shown):
    done = cli("train", *arguments)
    assert (done.status, done.err) == (0, "")
    assert shown in done.out and not HydraConfig.initialized()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hydra.run.dri=x"], "Did you mean 'hydra.run.dir'?"),
        (["hydra.launcher.nodes=2"], "'hydra.launcher.nodes'"),
        (["hydra/launcer=joblib"], "Did you mean 'hydra/launcher'?"),
        (["hydra/launcher=joblbi"], "Did you mean 'joblib'?"),
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=many"], "many"),
        (["hydra.run.dir=s3://bucket"], "URL"),
        (["hydra.run.dir=${nowhere}"], "hydra.run.dir"),
        (["hydra.run.dir=/dev/null/run"], "Cannot write to"),
        (["optim=glob(*)"], "Add --multirun"),
        (["--config-name", "nowhere"], "Cannot find primary config 'nowhere'"),
        (["--config-path", "nowhere"], "--config-path nowhere is not a folder"),
        (["--resolve"], "Add --cfg"),
        (["-c", "job", "-p", "optm"], "Did you mean 'optim'?"),
    ],
)
def test_a_mistake_gets_one_message_before_any_work(train, tmp_path, arguments, message):
    refused = train(*arguments, status=2)
    assert message in refused.err and refused.err.count("error:") == 1
    assert not list(tmp_path.iterdir())


def test_a_missing_plugin_names_its_extra(cli, monkeypatch):
    cli("train", "--info", "plugins")  # which registers them
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["sweeper"], "optuna.yaml")
    Path("own").mkdir()  # so that no earlier result is reused
    for arguments in (["recipe=dit", "hydra/sweeper=optuna", "-m"], ["hparams_search=dit"]):
        assert "pip install '.[optuna]'" in cli("train", *arguments, "-cd", "own").err


def test_a_launcher_without_multirun_is_not_dropped_in_silence(train):
    write_files({"own/experiment/big.yaml": "defaults: [{override /hydra/launcher: joblib}]"})
    assert "joblib has no effect without --multirun" in train("experiment=big", "-cd", "own").err


def test_a_warning_about_the_files_is_given_once(train):
    write_files({"own/optim/muon.yaml": "lr: 1"})
    assert train("-cd", "own", "seed=1,2", "-m").err.count("is ignored") == 1


def test_a_stored_config_cannot_configure_hydra(cli):
    run = cli.train("dit", *hook("Signal", step=2, name="SIGTERM"))
    write_files({"notes.py": CALLBACK})
    with (run.dir / "config.yaml").open("a") as config:
        config.write("hydra: {callbacks: {note: {_target_: notes.Note}}}\n")
    assert "cannot have the key 'hydra'" in cli("train", f"run.dir={run.dir}").err
    assert not Path("score").exists()
