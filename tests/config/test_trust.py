"""Code that came inside an opened folder runs only on opt-in."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import steadytrain
from helpers import REPO
from steadytrain.store.weights import Weights

CODE = """
from pathlib import Path
from steadytrain_recipes.dit import Dit
Path({mark!r}).touch()
"""


@pytest.fixture
def download(cli, tmp_path):
    """Makes the run `theirs`, whose config names code in it. That code leaves the file `ran`."""

    def make(file, key, name):
        run = shutil.copytree(REPO / "tests/released/0.1.0/dit", tmp_path / "theirs", symlinks=True)
        (run / file).parent.mkdir(exist_ok=True)
        (run / file).write_text(CODE.format(mark=str(tmp_path / "ran")))
        weights = Weights.load(run / "model.safetensors")
        config = yaml.safe_load((run / "config.yaml").read_text())
        for values in (config, weights.config):
            holder = values
            for part in key.split(".")[:-1]:
                holder = holder.setdefault(part, {})
            holder[key.rpartition(".")[2]] = name
        config["run"]["trust_code"] = True
        (run / "config.yaml").write_text(yaml.safe_dump(config))
        for folder in (run, run / "checkpoints/best"):
            weights.save(folder)
        importlib.invalidate_caches()
        return run

    return make


def assert_refused(cli, tmp_path, *commands):
    for command in commands:
        done = cli(*command)
        assert done.status == 2
        assert "run.trust_code=true" in done.err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("key", ["recipe._target_", "model._target_", "data.reader"])
def test_each_way_to_open_a_download(cli, tmp_path, download, key):
    download("helper.py", key, "theirs.helper.Dit")
    Path("link").symlink_to("theirs")
    places = ("theirs", "link", "theirs/model.safetensors", "theirs/checkpoints/best")
    assert_refused(
        cli,
        tmp_path,
        *(["eval", place] for place in places),
        ["sample", "theirs", "--out", "out"],
        ["export", "theirs", "--out", "out"],
        ["train", "run.dir=theirs"],
        ["train", "recipe=dit", "run.init_from=theirs"],
    )


def test_a_model_in_a_subfolder_of_the_download(cli, tmp_path, download):
    run = download("helper.py", "recipe._target_", "theirs.helper.Dit")
    (run / "export").mkdir()
    shutil.copy(run / "model.safetensors", run / "export")
    assert_refused(cli, tmp_path, ["eval", "theirs/export"])
    for name in ("model.safetensors", "launches.json"):  # now it is a package with one's runs in it
        (run / name).unlink(missing_ok=True)
    assert cli("eval", "theirs/export").status == 0


def test_the_opt_in(cli, tmp_path, download):
    download("helper.py", "recipe._target_", "theirs.helper.Dit")
    assert steadytrain.load("theirs", "run.trust_code=true").sample()
    assert (tmp_path / "ran").exists()


def test_a_hook_matters_only_to_training(cli, tmp_path, download):
    download("helper.py", "hooks.a._target_", "theirs.helper.Dit")
    assert cli("eval", "theirs").status == 0
    assert_refused(cli, tmp_path, ["train", "run.dir=theirs"])


@pytest.mark.parametrize("file", ["helper.py", "helper/__init__.py", "src/helper.py"])
def test_from_inside_the_download(cli, tmp_path, download, monkeypatch, file):
    monkeypatch.chdir(download(file, "recipe._target_", "helper.Dit"))
    Path("pyproject.toml").write_text(
        '[project.entry-points."steadytrain.recipes"]\na = "helper.b"'
    )
    before = list(sys.path)
    assert_refused(cli, tmp_path, ["sample", ".", "--out", "out", "--seed", "1"])
    ours = "recipe._target_=steadytrain_recipes.dit.Dit"
    assert cli("sample", ".", ours, "--out", "out", "--seed", "1").status == 0
    assert sys.path == before and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("into", ["runs/mine", "."])
def test_ones_own_run_opens_beside_its_code(cli, tmp_path, into):
    Path("mine.py").write_text(CODE.format(mark="ran"))
    assert cli.train("dit", "recipe._target_=mine.Dit", into=into).status == 0
    for command in (["eval", into], ["train", f"run.dir={into}", "trainer.max_steps=5"]):
        del sys.modules["mine"]
        assert cli(*command).status == 0
