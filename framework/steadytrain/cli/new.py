"""Write a project with a recipe of your own, ready to train."""

import importlib.util
import keyword
import re
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from steadytrain.cli.options import add_force, path_argument
from steadytrain.config.groups import SHIPPED_CONF, WHOLE_RUN_GROUPS, group_options
from steadytrain.errors import InputError, printable, suggest

_STARTER = Path(__file__).parents[1] / "starter"
_NOT_TEXT_IN_YAML = {"null", "true", "false", "yes", "no", "on", "off", "inf", "nan"}
_FOLDERS = {"tests", "runs", "conf", "src"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  steadytrain new spirals && cd spirals\n"
    parser.epilog += "  steadytrain train recipe=spirals\n  steadytrain new my_asr --from asr_ctc"
    parser.add_argument("name", metavar="NAME", help="of the recipe, and of its package")
    parser.add_argument("--dir", type=path_argument, help="the project's folder; ./NAME by default")
    parser.add_argument(
        "--from",
        dest="source",
        metavar="RECIPE",
        help="the shipped recipe to copy; by default, a small classifier",
    )
    add_force(parser)


def run(args: Namespace) -> int:
    from steadytrain._util.outputs import Outputs

    name, folder = args.name, args.dir or Path(args.name)
    package = name.lower().replace("-", "_")
    _check_name(name, package)

    def filled(text: str) -> str:
        return text.replace("{name}", name).replace("{package}", package)

    files = {
        Path(filled(_place(file))): filled(file.read_text(encoding="utf-8")).encode()
        for file in sorted(_STARTER.glob("*.*"))
    }
    if args.source:
        files = {place: text for place, text in files.items() if place.parts[0] != package}
        files |= _copy_of(args.source, name, package)
    outputs = Outputs(force=args.force, option="NAME or --dir")
    for place, content in files.items():
        outputs.check(folder / place, _holds(content, folder / place))
    try:
        for place, content in files.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            (folder / place).write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Fix --dir.") from None
    needs = re.search(rb"# It needs: (.*)", files[Path(package, "conf/recipe", f"{name}.yaml")])
    train = f"steadytrain train recipe={name} {needs[1].decode() if needs else ''}".strip()
    lines = ["Wrote", *(f"  {folder / place}" for place in files), "", "Next:"]
    print(printable("\n".join([*lines, f"  cd {shlex.quote(str(folder))}", f"  {train}"])))
    return 0


def _copy_of(recipe: str, name: str, package: str) -> dict[Path, bytes]:
    """A shipped recipe's package, and each config file that names one of its classes."""
    from steadytrain.config.projects import module_files

    if recipe not in (shipped := group_options(SHIPPED_CONF)["recipe"]):
        raise InputError(f"There is no shipped recipe '{recipe}'. {suggest(recipe, shipped)}")
    defaults = (SHIPPED_CONF / f"recipe/{recipe}.yaml").read_bytes()
    module = re.findall(rb"_target_: (\S+)\.\w+", defaults)[0]
    home, mention = module_files(module.decode())[-1], re.compile(re.escape(module) + rb"\b")
    sources = {Path(package, file.relative_to(home)): file for file in home.glob("**/*.*")}
    for file in SHIPPED_CONF.glob("*/*.yaml"):
        if file.parent.name not in WHOLE_RUN_GROUPS and mention.search(file.read_bytes()):
            sources[Path(package, "conf", file.relative_to(SHIPPED_CONF))] = file
    files = {place: file.read_bytes() for place, file in sources.items() if file.suffix != ".pyc"}
    renamed = defaults.replace(f"name: {recipe}".encode(), f"name: {name}".encode())
    files[Path(package, "conf/recipe", f"{name}.yaml")] = renamed
    return {place: mention.sub(package.encode(), files[place]) for place in sorted(files)}


def _holds(content: bytes, file: Path) -> bool:
    return file.is_file() and file.read_bytes().splitlines() == content.splitlines()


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
