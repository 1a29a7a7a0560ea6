"""Composition, overrides, and the messages for mistakes."""

import re
import subprocess
import sys

import pytest
import yaml

from steadytrain import Stability
from steadytrain.config.compose import compose
from steadytrain.config.groups import SHIPPED_CONF, group_options
from steadytrain.recipe import load_recipe

GROUPS = group_options(SHIPPED_CONF)
FIRST_FOUR = ["fp32_residual", "fp32_modulation", "fp32_norm", "zero_infinity"]


def config(*overrides):
    return load_recipe(compose(overrides)).config


@pytest.mark.parametrize(
    "pick", [f"{group}={option}" for group in GROUPS for option in GROUPS[group]]
)
def test_every_shipped_config_is_valid_and_survives_storing(pick):
    is_speech = re.search("asr|conformer|spoken|an4|wav2vec2|librispeech", pick)
    recipe = "speech_dit" if "speech_dit" in pick else "asr_ctc" if is_speech else "dit"
    recipe = "whisper" if "whisper" in pick else recipe
    chosen = config(f"recipe={recipe}", pick, "data.root=corpus")
    assert load_recipe(chosen.to_values()).config.to_values() == chosen.to_values()


def test_presets():
    def preset(name):
        return config("recipe=dit", f"stability={name}").stability.model_dump()

    default = preset("default")
    assert default == Stability(clip_norm=1, spike_factor=10).model_dump()
    assert all(default[flag] for flag in FIRST_FOUR)
    assert preset("none") == default | dict.fromkeys(FIRST_FOUR, False)
    assert preset("debug") == default | {"inf_check": "warn"}
    assert preset("strict") == default | {"inf_check": "raise"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "Did you mean 'optim.lr'?"),
        ("+optim.typo=2", "'optim.typo'"),
        ("++stability.fp32_residul=true", "Did you mean 'stability.fp32_residual'?"),
        ("trainr.max_steps=5", "'trainr.max_steps'. Did you mean 'trainer'?"),
        ("max_steps=5", "Did you mean 'trainer.max_steps'?"),
        ("+model.widht=5", "Did you mean 'model.width'?"),
        ("stability=strcit", "Did you mean 'strict'?"),
        ("recipe=dti", "Did you mean 'dit'?"),
        ("experiment=an5", "Did you mean 'an4'?"),
        ("trainer.precision=fp61", "Did you mean 'fp16'?"),
        ("trainer.precision=16", "fp16"),
        ("trainer.max_steps=many", "trainer.max_steps=many is not valid"),
        ("trainer.max_steps=0", "greater than 0"),
        ("trainer.max_steps=null", "set trainer.max_steps or trainer.max_minutes"),
        ("trainer.accumulate=true", "should be a number"),
        ("trainer.device=gpu", "auto, cpu, cuda"),
        ("trainer.device=cuda:63", "torch finds"),
        ("trainer=5", "is a section"),
        ("seed.x=5", "'seed' is a value"),
        ("optim.lr=nan", "finite"),
        ("optim.lr=1,2", "--multirun"),
        ("optim.lr=${nowhere}", "optim.lr"),
        ("optim.lr=[", "Cannot read the override"),
        ("optim._target_=os.system", "must be a subclass of OptimizerConfig"),
        ("optim._target_=null", "optim"),
        ("optim={_target_:steadytrain.optim.OptimizerConfig}", "needs these methods: build"),
        ("recipe._target_=steadytrain.Recipe", "build_model, dataset, losses"),
        ("model={width:96,heads:5}", "multiple of 4 and of heads"),
        ("model.patch_size=3", "Choose from 1, 2, 4, 8"),
        ("model=conformer_s", "must be a subclass of DiTModelConfig"),
        ("stability.grad_clamp=[5,-1]", "lower one below the upper"),
        ("stability.grad_clamp=true", "write 5, [-1, 5] or [-1, 5, true]"),
        ("stability.inf_check=wran", "Did you mean 'warn'?"),
        ("stability.fp32_modules=[blocks.0.mpl]", "Did you mean 'blocks.0.mlp'?"),
        ("hooks.mine._target_=nowhere.Hook", "Cannot import 'nowhere.Hook'"),
        ("hooks.mine={_target_:rigs.LossSum,factr:2}", "Did you mean 'hooks.mine.factor'?"),
        ("hooks.mine={_target_:rigs.LossSum,factor:big}", "hooks.mine.factor=big"),
        ("hooks.mine._target_=rigs.Crash", "hooks.mine.step needs a value"),
        ("data.train=nowhere", "There is no"),
        ("experiment=an4", "data.root needs a value"),
        ("fp16", "KEY=VALUE"),
        ("--multi-run", "unrecognized arguments"),
    ],
)
def test_a_mistake_gets_one_message_before_any_work(cli, tmp_path, override, message):
    recipe = [] if override.startswith(("recipe=", "experiment")) else ["recipe=dit"]
    result = cli("train", *recipe, override)
    assert result.status == 2
    assert message in result.err
    assert result.err.count("error:") == 1
    assert not list(tmp_path.iterdir())


def test_no_recipe_or_a_misspelt_command(cli):
    assert "recipe=asr_ctc|dit" in cli("train").err
    assert "Did you mean 'recipe'?" in cli("train", "recipie=dit").err
    assert "Did you mean 'train'?" in cli("trian").err


def test_overriding_one_limit_clears_the_other():
    def limits(*overrides):
        trainer = config(*overrides).trainer
        return trainer.max_steps, trainer.max_minutes

    assert limits("recipe=dit", "trainer.max_minutes=2") == (None, 2)
    assert limits("experiment=fashion_mnist", "trainer.max_steps=7") == (7, None)
    assert limits("recipe=dit", "trainer.max_steps=7", "trainer.max_minutes=2") == (7, 2)


def test_data_train_replaces_the_default_data():
    assert config("experiment=fashion_mnist", "data.train=mine").data.root is None


@pytest.mark.parametrize("path", ["my data/é.jsonl", "a,b=c[1].jsonl", "2024", "it's", "C:\\x\\"])
def test_paths_are_taken_as_typed(path):
    assert str(config("recipe=dit", f"data.train={path}").data.train).endswith(path)


def test_own_config_groups(cli, tmp_path):
    for name, text in {
        "stability/mine.yaml": "\ufeffinf_check: off\r\nclip_norm: 2\r\n",
        "optim/gentle.yaml": "defaults: [adamw, _self_]\nlr: 1e-5\n",
        "experiment/mine.yaml": "\ufeff---\ntrainer: {max_steps: 1e3, log_every: '7'}\n",
        "hooks/sum.yaml": "total: {_target_: rigs.LossSum}\n",
        "stability/none.yaml": "clip_norm: 3\n",
        "stability/broken.yaml": "clip_norm: [\n",
    }.items():
        (tmp_path / "my conf" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "my conf" / name).write_text(text, encoding="utf-8")
    base = ["train", "recipe=dit", "--config-dir", "my conf", "--cfg", "job"]
    result = cli(*base, "stability=mine", "optim=gentle", "hooks=sum", "experiment=mine")
    shown = yaml.safe_load(result.out)
    assert (shown["stability"]["inf_check"], shown["stability"]["clip_norm"]) == ("none", 2)
    assert (shown["trainer"]["max_steps"], shown["trainer"]["log_every"]) == (1000, 7)
    assert shown["optim"]["lr"] == 1e-5
    assert shown["hooks"] == {"total": {"_target_": "rigs.LossSum"}}
    assert "none.yaml is ignored" in result.err
    broken = cli(*base, "stability=broken")
    assert broken.status == 2
    assert "broken.yaml" in broken.err


@pytest.mark.parametrize("command", [[], ["train"], ["eval"], ["transcribe"], ["sample"]])
def test_help_imports_nothing_heavy(command):
    run = [sys.executable, "-X", "importtime", "-m", "steadytrain", *command, "--help"]
    done = subprocess.run(run, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "usage: steadytrain" in done.stdout
    assert "steadytrain.cli" in imported
    assert not imported & {"torch", "hydra", "numpy", "pydantic"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_yaml_as_people_save_it(cli, tmp_path, encoding):
    (tmp_path / "mine/recipe").mkdir(parents=True)
    text = "# @package _global_\r\ndefaults: [dit, _self_]\r\ndata:\r\n  train: /café\r\n"
    (tmp_path / "mine/recipe/saved.yaml").write_bytes(text.encode(encoding))
    assert "train: /café" in cli("train", "recipe=saved", "--config-dir=mine", "-c", "job").out


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.train=/a b,c=é[1]", "/a b,c=é[1]"),
        ("data.train=[/a b, /é=1]", ["/a b", "/é=1"]),
        ("data.train=['/a,b',/c]", ["/a,b", "/c"]),
        ("data.text_column=légende=1", "légende=1"),
    ],
)
def test_overrides_are_taken_as_typed(override, expected):
    key = override.partition("=")[0].removeprefix("data.")
    assert compose(["recipe=asr_ctc", override])["data"][key] == expected
