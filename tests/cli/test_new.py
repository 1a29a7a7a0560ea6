"""steadytrain new, and how a project's configs are found."""

import json
import re
import runpy
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hatchling.builders.wheel import WheelBuilder
from safetensors.torch import load_file

from helpers import assert_same, fine_tune, small
from steadytrain.config.groups import SHIPPED_CONF, group_options


@pytest.fixture
def project(cli, tmp_path, monkeypatch):
    assert cli("new", "My-task", "--dir", "a folder").status == 0
    monkeypatch.chdir(tmp_path / "a folder")
    return Path.cwd()


def test_the_project_is_small_and_passes_its_own_test(project):
    lengths = [len(file.read_text().splitlines()) for file in project.rglob("*.py")]
    assert len(lengths) == 5
    assert max(lengths) <= 60
    runpy.run_path("tests/test_my_task.py")["test_the_recipe_keeps_the_contract"]()


def test_the_doctor_names_a_bad_row_of_its_data(cli, project):
    x = np.random.default_rng(0).normal(size=(64, 5))
    x[7, 1] = np.nan
    np.savez("mine.npz", x=x, y=np.arange(64) % 2)
    given = ["data.train=mine.npz", "data.batch_size=32", "trainer.max_steps=4", "run.dir=run"]
    assert cli("train", "recipe=My-task", *given).status == 0
    report = json.loads(cli("diagnose", "run", "--json").out)
    assert (report["cause"], report["samples"]) == ("bad_input", ["row-7"])
    assert "row-7" in Path("run/report.html").read_text()
    assert "numpy.savez" in cli("train", "recipe=My-task", "data.train=README.md").err


def test_once_installed_it_is_found_from_anywhere(cli, project, tmp_path, monkeypatch):
    (wheel,) = WheelBuilder(str(project)).build(directory=str(tmp_path), versions=["standard"])
    monkeypatch.chdir(tmp_path)
    assert "There is no recipe=My-task" in cli("train", "recipe=My-task").err
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert cli("train", "recipe=My-task", "trainer.max_steps=2").status == 0
    (tmp_path / "site/my_task/conf").rename("gone")
    broken = cli("train", "recipe=dit", "--cfg", "job")
    assert broken.status == 0
    assert "names 'my_task', which is not a package with a conf folder" in broken.err


def test_a_shadowed_config_is_reported(cli, project):
    for file in ["my_task/conf/recipe/dit.yaml", "mine/recipe/My-task.yaml"]:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text("seed: 5\n")
    shown = cli("train", "recipe=dit", "--cfg", "job", "--config-dir", "mine")
    assert "conf/recipe/dit.yaml is ignored: a shipped config has the same name" in shown.err
    assert "My-task.yaml is ignored: mine/recipe/My-task.yaml has the same name" in shown.err


def test_an_unread_conf_folder_is_pointed_out(cli):
    Path("conf/model").mkdir(parents=True)
    for name in ("dit_s", "mine"):
        Path(f"conf/model/{name}.yaml").write_text("width: 8\n")
    assert "dit_s.yaml is ignored" in cli("train", "recipe=dit", "model=dit_s", "-c", "job").err
    assert "add --config-dir conf" in cli("train", "recipe=dit", "model=mine").err


def test_a_group_for_which_the_recipe_has_no_default_can_be_picked(cli, project):
    Path("my_task/conf/model").mkdir()
    Path("my_task/conf/model/wide.yaml").write_text("width: 512\n")
    assert "width: 512" in cli("train", "recipe=My-task", "model=wide", "--cfg", "job").out


def test_a_recipe_takes_the_files_of_its_own_project(cli, project):
    file = Path("pyproject.toml")
    file.write_text(file.read_text().replace('My-task = "', 'other = "other"\nMy-task = "'))
    for package, width in {"other": 5, "my_task": 7}.items():
        Path(package, "conf/model").mkdir(parents=True)
        Path(package, "conf/model/small.yaml").write_text(f"width: {width}\n")
    assert "width: 7" in cli("train", "recipe=My-task", "model=small", "--cfg", "job").out


def test_broken_project_files_get_one_message(cli, project):
    Path("my_task/conf/recipe/My-task.yaml").write_text("seed: 1\nseed: a: b\n")
    assert 'conf/recipe/My-task.yaml", line 2' in cli("train", "recipe=My-task").err
    Path("pyproject.toml").write_text(Path("pyproject.toml").read_text() + "[oops\n")
    assert "pyproject.toml" in cli("train", "recipe=My-task").err


@pytest.mark.parametrize("name", ["dit", "torch", "class", "null", "tests", "a/b", "1a", "é", "a-"])
def test_a_name_that_would_not_work_is_refused(cli, tmp_path, name):
    assert cli("new", name).status == 2
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(cli, tmp_path):
    Path("README.md").write_text("mine")
    assert "README.md exists" in cli("new", "task", "--dir", ".").err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("source", ["asr_ctc", "dit", "speech_dit"])
def test_a_copy_of_a_shipped_recipe_trains_as_the_original(cli, tones, source):
    original = cli.train(source, steps=2)
    assert cli("new", "mine", "--from", source, "--dir", ".").status == 0
    settings = [*small(source, tones)[1:], "trainer.max_steps=2", "run.dir=copy"]
    copy = cli("train", "recipe=mine", *settings)
    assert (copy.status, "ignored" in copy.err) == (0, False)
    assert_same(load_file("copy/model.safetensors"), original.weights)
    assert "steadytrain_recipes" not in Path("copy/config.yaml").read_text()


@pytest.mark.parametrize("source", group_options(SHIPPED_CONF)["recipe"])
def test_a_copy_uses_nothing_of_its_original(cli, source):
    assert "steadytrain train recipe=mine" in cli("new", "mine", "--from", source, "--dir=.").out
    texts = (file.read_text() for file in Path("mine").rglob("*.py"))
    assert not any(re.search(rf"steadytrain_recipes\.{source}\b", text) for text in texts)
    needed = ["model.pretrained=a/b", "data.train=."] * (source == "text_to_image")
    assert "_target_: mine." in cli("train", "recipe=mine", *needed, "-c", "job").out


def test_edits_to_a_copy_take_effect_in_it_alone(cli):
    cli("new", "mine", "--from", "dit", "--dir", ".")
    file = Path("mine/conf/model/dit_mini.yaml")
    file.write_text(file.read_text().replace("width: 128", "width: 64"))
    assert "width: 64" in cli("train", "recipe=mine", "model=dit_mini", "-c", "job").out
    original = cli("train", "recipe=dit", "model=dit_mini", "-c", "job")
    assert "width: 128" in original.out and not original.err
    assert "Did you mean 'dit'" in cli("new", "other", "--from", "ditt").err


def test_a_copy_of_text_to_image_trains(cli, pipeline, captioned):
    cli("new", "mine", "--from", "text_to_image", "--dir", ".")
    assert cli("train", "recipe=mine", *fine_tune(pipeline("flux"), captioned)[1:]).status == 0
