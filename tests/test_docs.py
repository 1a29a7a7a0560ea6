"""The docs' examples. Blocks that are marked `quick` run as written, in the order of their page."""

import inspect
import re
import shlex
from pathlib import Path

import pytest

import make_config_reference
from helpers import REPO
from hosts import fresh_accelerate
from steadytrain import Recipe
from steadytrain.testing import check_recipe
from steadytrain_recipes import SPOKEN_DIGITS

PAGES = [REPO / "README.md", REPO / "CONTRIBUTING.md", *sorted(REPO.glob("docs/**/*.md"))]
PAGES.append(REPO / "benchmarks/README.md")


def blocks(page):
    """The language, whether it is quick, and the text of each."""
    return re.findall(r"^```(\w+)( quick)?\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return list(filter(None, lines))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(quick for _, quick, _ in blocks(p))], ids=lambda p: p.name
)
def test_quick_blocks_run(cli, monkeypatch, page):
    for language, quick, text in blocks(page):
        if file := quick and re.match(r"# (\S+\.(?:py|yaml))\n", text):
            Path(file[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(file[1]).write_text(text)
        elif quick and language == "python":
            with fresh_accelerate():
                exec(text, {"__name__": "example"})
        for program, *arguments in commands(text) if quick and language == "sh" else ():
            if program == "cd":
                monkeypatch.chdir(*arguments)
                continue
            assert program == "steadytrain"
            result = cli(*arguments)
            stops = "stability.on_bad_step=raise" in arguments
            assert result.status == 3 * stops, (arguments, result.err)
        for written in re.findall(r"  # (\w+/\w+\.\w+)$", text, re.MULTILINE) if quick else ():
            assert Path(written).is_file()


def test_the_other_commands_that_train_have_valid_configs(cli):
    shown = {
        tuple(words[words.index("train") + 1 :])
        for page in PAGES
        for language, quick, text in blocks(page)
        if language == "sh" and not quick
        for words in commands(text)
        if "steadytrain" in words and "train" in words
    }
    shipped = [
        words
        for words in shown
        if re.search("recipe=(asr|dit|speech|text_to|whisper)", " ".join(words))
    ]
    assert len(shipped) > 10
    for words in shipped:
        assert cli("train", *words, "--cfg", "job").status == 0, words


def prose(page):
    """Without code blocks, where a comment would pass for a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?://)([^)]*)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_config_reference_is_current():
    advice = "Run python scripts/make_config_reference.py"
    assert make_config_reference.OUT.read_text() == make_config_reference.page(), advice


def test_each_method_of_a_recipe_has_an_example_that_runs():
    examples = "".join(text for page in PAGES for _, quick, text in blocks(page) if quick)
    methods = inspect.getmembers(Recipe, inspect.isroutine)
    public = {n for n, m in methods if n[0] != "_" and not m.__doc__.startswith("Internal")}
    assert len(public) > 20
    assert {name for name in public if f"    def {name}(self" not in examples} == set()


def test_only_the_reference_has_a_table_of_keys():
    reference = make_config_reference.OUT
    keys = set(re.findall(r"^\| `([\w.]+)` \|", reference.read_text(), re.MULTILINE))
    tables = (t for p in PAGES if p != reference for t in re.findall(r"(?:\n\|.*)+", prose(p)))
    described = (t for t in tables if re.search(r"\| Meaning \|", t))
    assert {key for t in described for key in re.findall(r"\n\| `([\w.]+)`", t)} & keys == set()


def test_the_speech_example_keeps_the_contract_and_transcribes(cli, monkeypatch, tones):
    test_quick_blocks_run(cli, monkeypatch, REPO / "docs/guides/speech_recipe.md")
    assert cli("transcribe", "runs/mine", next(SPOKEN_DIGITS.glob("test/*"))).status == 0
    check_recipe("recipe=my_asr", "model.depth=1", f"data.train={tones}", config_dir="my_conf")
