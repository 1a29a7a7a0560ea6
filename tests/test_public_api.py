"""The public names are those of docs/reference/api.md, and shipped recipes use no others."""

import ast
import importlib
import re

import pytest

from helpers import REPO

SECTIONS = re.split(
    r"^## `([\w.]+)`$", (REPO / "docs/reference/api.md").read_text(), flags=re.MULTILINE
)
PUBLIC = {
    module: set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|[^|]*", text, re.MULTILINE))))
    for module, text in zip(SECTIONS[1::2], SECTIONS[2::2], strict=True)
}
OUTSIDE = [*REPO.glob("recipes/*/*/**/*.py"), *REPO.glob("framework/steadytrain/starter/*.py")]


@pytest.mark.parametrize("name", PUBLIC)
def test_the_page_lists_what_each_module_exports(name):
    module = importlib.import_module(name)
    assert PUBLIC[name] == set(module.__all__)
    assert all(hasattr(module, public) for public in PUBLIC[name])


def test_recipes_import_only_public_names():
    used = set()
    for file in OUTSIDE:
        own = f"steadytrain_recipes.{file.relative_to(REPO).parts[2]}"
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and not (node.level or node.module.startswith(own)):
                used |= {(node.module, alias.name) for alias in node.names}
            elif isinstance(node, ast.Import):
                used |= {(alias.name, "") for alias in node.names}
    ours = {(module, name) for module, name in used if module.startswith("steadytrain")}
    assert len(ours) > 40
    assert {(module, name) for module, name in ours if name not in PUBLIC.get(module, ())} == set()
