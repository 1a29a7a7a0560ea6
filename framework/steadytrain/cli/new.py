"""Write a small project with a recipe of your own, ready to train."""

import importlib.util
import keyword
import re
import shlex
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from steadytrain._util.outputs import Outputs
from steadytrain.cli.options import add_force, path_argument
from steadytrain.errors import InputError, printable

_STARTER = Path(__file__).parents[1] / "starter"
_NOT_TEXT_IN_YAML = {"null", "true", "false", "yes", "no", "on", "off", "inf", "nan"}
_FOLDERS = {"tests", "runs", "conf", "src"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  steadytrain new spirals && cd spirals\n"
    parser.epilog += "  steadytrain train recipe=spirals"
    parser.add_argument("name", metavar="NAME", help="of the recipe, and of its package")
    parser.add_argument("--dir", type=path_argument, help="the project's folder; ./NAME by default")
    add_force(parser)


def run(args: Namespace) -> int:
    name, folder = args.name, args.dir or Path(args.name)
    package = name.lower().replace("-", "_")
    _check_name(name, package)

    def filled(text: str) -> str:
        return text.replace("{name}", name).replace("{package}", package)

    files = {
        folder / filled(_place(file)): filled(file.read_text(encoding="utf-8"))
        for file in sorted(_STARTER.glob("*.*"))
    }
    outputs = Outputs(force=args.force, option="NAME or --dir")
    for path, text in files.items():
        outputs.check(path, partial(_holds, text))
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Fix --dir.") from None
    steps = [shlex.join(["cd", str(folder)]), f"steadytrain train recipe={name}"]
    lines = ["Wrote", *(f"  {path}" for path in files), "", "Next:", *(f"  {s}" for s in steps)]
    print(printable("\n".join(lines)))
    return 0


def _holds(text: str, file: Path) -> bool:
    return file.read_bytes().splitlines() == text.encode().splitlines()


def _place(file: Path) -> str:
    """Where in the project a file of the starter goes."""
    elsewhere = {
        "recipe.yaml": "{package}/conf/recipe/{name}.yaml",
        "test.py.in": "tests/test_{package}.py",
        "gitignore.in": ".gitignore",
    }
    usual = f"{{package}}/{file.name}" if file.suffix == ".py" else file.name.removesuffix(".in")
    return elsewhere.get(file.name, usual)


def _check_name(name: str, package: str) -> None:
    from steadytrain.config.files import ConfigFiles

    if len(name) > 60 or not re.fullmatch(r"[A-Za-z]([\w-]*[A-Za-z0-9])?", name, re.ASCII):
        raise InputError(
            f"'{name}' cannot name a recipe. Use up to 60 letters, digits, _ and -, as in "
            "my_recipe. A path goes after --dir."
        )
    if name in ConfigFiles().groups["recipe"]:
        raise InputError(f"There is a recipe={name} already. Choose another NAME.")
    if keyword.iskeyword(package) or package in _NOT_TEXT_IN_YAML | _FOLDERS or _is_module(package):
        raise InputError(f"Python, YAML or the project already uses '{package}'. Try my_{package}.")


def _is_module(name: str) -> bool:
    spec = importlib.util.find_spec(name)
    return bool(spec and spec.origin)  # a plain folder has none
