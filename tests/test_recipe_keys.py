"""The framework names nothing of a shipped recipe's. Recipes declare paths, options and charts."""

import ast
import importlib
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

import steadytrain
from helpers import REPO, read_rows
from steadytrain import Config, Section
from steadytrain.config.compose import compose
from steadytrain.config.groups import SHIPPED_CONF, group_options
from steadytrain.config.keys import recipe_keys
from steadytrain.inference.recipe_options import RecipeOptions, flag
from steadytrain.recipe import load_recipe

RELEASED = REPO / "tests/released/0.1.0"
GROUPS = group_options(SHIPPED_CONF)
TOY = """
from pathlib import Path
from typing import Annotated

from PIL import Image

from steadytrain import Section
from steadytrain.diffusion import SamplingConfig
from steadytrain.fields import AbsolutePath, Option
from steadytrain.starter.recipe import Classifier, ClassifierConfig

Path("imported").touch()


class Paint(Section):
    palette: AbsolutePath | None = None
    side: Annotated[int, Option("sample", name="canvas_side", metavar="N")] = 2
    "Pixels along 100% of an edge."
    shade: int = 0


class Slower(SamplingConfig):
    steps: int = 3


class ToyConfig(ClassifierConfig):
    paint: Paint = Paint()
    denoising: Slower = Slower()


class Toy(Classifier):
    config_type = ToyConfig
    charts = {"train/accuracy": "Share right", "valid/accuracy": None}

    def sample(self, model, per_class, classes=()):
        paint = self.config.paint
        yield "a", Image.new("L", (paint.side, self.config.denoising.steps), paint.shade)
"""
TOY_SETTINGS = ["recipe._target_=toy.Toy", "trainer.max_steps=1", "trainer.device=cpu"]


def own_keys(section, prefix=""):
    """The keys that a recipe's class defines, and all keys of a section that a recipe adds."""
    for name in type(section).model_fields:
        key, value = prefix + name, getattr(section, name)
        definers = [b for b in type(section).mro() if name in getattr(b, "model_fields", {})]
        is_added = key.partition(".")[0] not in Config.model_fields
        if is_added or definers[-1].__module__.startswith("steadytrain_recipes"):
            yield key
        if isinstance(value, Section):
            yield from own_keys(value, f"{key}.")


def recipe_names():
    """A pattern for each key, section, option, metric and model that only recipes have."""
    names, logged = {f"model={model}" for model in GROUPS["model"]}, []
    files = {model: (SHIPPED_CONF / f"model/{model}.yaml").read_text() for model in GROUPS["model"]}
    by_class = {re.search(r"_target_: (\S+)", text)[1]: model for model, text in files.items()}
    jobs = [[f"recipe={t.split('.')[1]}", f"model={model}"] for t, model in by_class.items()]
    for job in [*jobs, *([f"recipe={name}"] for name in GROUPS["recipe"])]:
        config = load_recipe(compose(job)).config
        names |= set(own_keys(config)) - {"model"}
        for command in ("sample", "transcribe"):
            names |= set(map(flag, RecipeOptions(config.to_values(), command).declared))
    for file in RELEASED.glob("*/metrics.jsonl"):
        logged.append({key for row in read_rows(file) for key in row})
    metrics = {key.partition("/")[2] for key in set.union(*logged) - set.intersection(*logged)}
    # A section's name may be a plain word, so it counts only as a whole string or before `.*`.
    sections = "|".join({name for name in names if name.isidentifier()} - {"text"})  # a JSON key
    others = "|".join(re.escape(name) for name in names if not name.isidentifier())
    return re.compile(
        rf"^({sections})$|(?<![\w.-])(({sections})\.\*|({others})(?![\w-]))"
        rf"|\b(?i:{'|'.join(metrics)})\b"
    )


def texts_of(file):
    """Its strings and comments."""
    source = file.read_text()
    if file.suffix != ".py":
        return [source]
    constants = (node.value for node in ast.walk(ast.parse(source)) if type(node) is ast.Constant)
    return [*(value for value in constants if type(value) is str), *re.findall("# .*", source)]


def test_the_framework_names_nothing_of_a_recipe():
    forbidden = recipe_names()
    for planted in (
        "vae.pretrained",
        "sampling",
        "of sampling.*",
        "--beam",
        "valid/blank_share",
        "WER",
    ):
        assert forbidden.search(planted)
    framework = REPO / "framework/steadytrain"
    found = {
        (file.relative_to(framework).as_posix(), match[0])
        for file in [*framework.rglob("*.py"), *framework.rglob("*.html")]
        if file.parent.name != "starter"  # it is a recipe
        for text in texts_of(file)
        for match in forbidden.finditer(text)
    }
    unrelated = {("data/formats/speech/lhotse.py", "features"), ("_util/text.py", "decoding")}
    unrelated.add(("diffusion/autoencoder.py", "vae"))  # a pipeline's folder
    unrelated.add(
        ("data/formats/shards/parquet.py", "features")
    )  # those of Hugging Face's datasets
    unrelated.add(("pretrained/lora.py", "model.lora_modules"))  # `LoraConfig` declares it
    # That of `sample` is the framework's own. Whisper has one of the same name for `transcribe`.
    of_sample = ("cli/sample.py", "recipe_extras.py")
    unrelated |= {(file, "--prompt") for file in of_sample}
    assert found - unrelated == set()


@pytest.fixture
def toy(cli):
    Path("toy.py").write_text(TOY)
    importlib.invalidate_caches()
    Path("conf/recipe").mkdir(parents=True)
    Path("conf/recipe/toy.yaml").write_text("recipe: {name: toy}")

    def train(*overrides):
        given = ["recipe=toy", "--config-dir=conf", *TOY_SETTINGS, "run.dir=run", *overrides]
        done = cli("train", *given)
        assert done.status == 0, done.err
        return done

    return train


def test_a_recipes_path_key_is_taken_as_typed(cli, toy):
    assert "/2024\n" in toy("paint.palette=2024", "-c", "job").out
    swept = toy("paint.palette=007,é[1]", "-c", "job", "--multirun").out
    assert [Path(job["paint"]["palette"]).name for job in yaml.safe_load_all(swept)] == [
        "007",
        "é[1]",
    ]
    toy()
    del sys.modules["toy"]  # as in a new process
    assert "/a,b\n" in cli("train", "run.dir=run", "paint.palette=a,b", "-c", "job").out
    assert steadytrain.load("run", "paint.palette=1e3").config.paint.palette.name == "1e3"
    assert "paint.palette is empty" in cli("eval", "run", "paint.palette=").err
    assert "Add --multirun" in cli("eval", "run", "paint.side=1,2").err


def test_the_shipped_path_keys_are_found_by_type():
    def paths(*overrides):
        return {name for name, key in recipe_keys(compose(overrides)).items() if key.is_path}

    shared = paths("recipe=speech_dit")
    assert paths("recipe=dit") - shared == {
        "vae.pretrained",
        "repa.teacher",
        "frechet.features",
        "frechet.inception",
    }
    assert paths("recipe=asr_ctc", "model=wav2vec2") - shared == {
        *("model.pretrained", "decoding.lm", "tokenizer.file", "scoring.spellings"),
        *("augment.noise", "augment.reverb"),
    }


def test_a_recipes_options(cli, toy):
    def sampled(*arguments):
        done = cli("sample", *arguments, "--out", "out")
        assert done.status == 0, done.err
        with Image.open("out/a/0000.png") as picture:
            return *picture.size, picture.getpixel((0, 0))

    toy()
    assert sampled("run") == (2, 3, 0)
    assert sampled("--canvas-side", 5, "run", "seed=1", "--steps=4") == (5, 4, 0)
    assert sampled("run/checkpoints/last", "--canv", 6, "paint.shade=9") == (6, 3, 9)
    model = steadytrain.load("run")
    assert model.sample(canvas_side=7, steps=1)["a"][0].size == (7, 1)
    assert model.sample()["a"][0].size == (2, 3)
    for arguments, message in [
        (["--canvas-sied", 1], "Did you mean '--canvas-side'?"),
        (["--canvas-side", "wide"], "paint.side=wide is not valid"),
        (["--guid", 1], "--guidance, --guidance-below"),
        (["--canvas-side"], "expected one argument"),
    ]:
        refused = cli("sample", "run", "--out", "out", *arguments)
        assert refused.status == 2 and message in refused.err


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["sample"], "sample RUN --help"),
        (["sample", "nowhere"], "sample RUN --help"),
        (["sample", "--steps", 2, "--out", ".", RELEASED / "dit"], "--vae DIR vae.pretrained"),
        (["transcribe", RELEASED / "asr_ctc"], "--window S decoding.window_seconds: Seconds"),
    ],
)
def test_help_lists_the_options_of_a_run(cli, capsys, arguments, shown):
    with pytest.raises(SystemExit, match="0"):
        cli(*arguments, "--help")
    assert shown in " ".join(capsys.readouterr().out.split())


def test_an_option_that_limits_memory_is_the_advice(cli, monkeypatch):
    def exhaust(*_):
        raise MemoryError

    monkeypatch.setattr("steadytrain.TrainedModel.words", exhaust)
    assert "Give a smaller --window." in cli("transcribe", RELEASED / "asr_ctc", "a.wav").err


def titles(cli, run):
    assert cli("report", run, "--out", "page.html").status == 0
    return re.findall("<figcaption>(.*)</figcaption>\n", Path("page.html").read_text())


def test_a_recipes_charts_are_read_only_from_trusted_code(cli, toy):
    toy()
    del sys.modules["toy"]
    assert titles(cli, "run")[:3] == ["Loss", "Share right", "Gradient norm"]

    shutil.copytree("run", "theirs/0", symlinks=True)
    config = Path("theirs/0/config.yaml")
    Path("imported").unlink()
    for module in ("theirs/0/toy.py", "theirs/toy.py"):
        shutil.copy("toy.py", module)
        importlib.invalidate_caches()
        target = module.replace("/", ".").replace(".py", ".Toy")
        config.write_text(re.sub(r"\S*toy\.Toy", target, config.read_text()))
        assert titles(cli, "theirs")[:3] == ["Loss", "Validation accuracy", "Gradient norm"]
    assert not Path("imported").exists()


def test_a_released_run_keeps_its_charts(cli):
    assert titles(cli, RELEASED / "asr_ctc")[:3] == ["Loss", "Validation WER", "Gradient norm"]


@pytest.mark.parametrize("pick", ["asr_ctc model=wav2vec2", "whisper", "text_to_image"])
def test_every_recipe_reads_the_lora_keys_alike(pick):
    given = [*f"recipe={pick}".split(), "model.pretrained=a/b", "data.train=.", "model.lora_rank=0"]
    config = load_recipe(compose(given)).config.model
    config.add_adapters(model := torch.nn.Linear(2, 2))
    assert model.weight.requires_grad
    config.lora_rank, config.lora_alpha = 4, None
    assert config.lora_scale == 1
