"""The built wheel, away from the checkout."""

import json
import os
import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from helpers import REPO

PROGRAM = """
import hydra, steadytrain, steadytrain_recipes
from steadytrain.cli import main
assert all("site" in package.__file__.split("/") for package in (steadytrain, steadytrain_recipes))
for recipe in ("asr_ctc", "dit", "speech_dit"):
    short = ["trainer.max_steps=2", "model.width=32", "model.depth=1"]
    short += ["sampling.steps=2"] * (recipe != "asr_ctc")
    assert main(["train", f"recipe={recipe}", f"run.dir={recipe}", *short]) == 0
with hydra.initialize_config_module("steadytrain.conf", version_base="1.3"):
    assert hydra.compose("config", ["recipe=dit"]).recipe.name == "dit"
assert main(["new", "mine", "--dir", "."]) == 0
assert main(["train", "recipe=mine", "trainer.max_steps=2"]) == 0
"""


def test_the_wheel_runs_each_recipe_beside_a_users_own_conf_and_recipes(tmp_path):
    (wheel,) = WheelBuilder(str(REPO)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    claimed = {path.name for path in (tmp_path / "site").iterdir() if "dist-info" not in path.name}
    assert claimed == {"steadytrain", "steadytrain_recipes"}

    project = tmp_path / "project"
    for name in ("conf/config.yaml", "conf/recipe/dit.yaml", "recipes/__init__.py"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("not: [ours")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=project, env=environment, check=True)
    assert "test/wer" in json.loads((project / "asr_ctc/summary.json").read_text())["metrics"]
    assert (project / "dit/previews/step-00000002.png").is_file()
