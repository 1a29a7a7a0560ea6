"""Parse a command whose options depend on the recipe of its RUN argument."""

import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING

from steadytrain._util.paths import local_path
from steadytrain.errors import InputError, suggest

if TYPE_CHECKING:
    from steadytrain.inference.trained_model import TrainedModel

OVERRIDE = re.compile(r"[a-z]+(\.\w+)+=")
_TAKE_NO_VALUE = ("--json", "--timestamps", "--force", "--help", "-h")


def parse(parser: ArgumentParser, command: str, arguments: list[str]) -> Namespace:
    """Read RUN first, and add its recipe's options to the parser."""
    run, *others = _positionals(arguments) or [""]
    parser.epilog = f"The recipe adds options of its own. '{parser.prog} RUN --help' lists them."
    wants_help = not {"-h", "--help"}.isdisjoint(arguments)
    if not run or (wants_help and not _is_model(local_path(run))):
        return parser.parse_intermixed_args(arguments)

    from steadytrain.inference.recipe_options import RecipeOptions, flag
    from steadytrain.inference.stored_model import StoredModel

    stored = StoredModel(local_path(run))
    overrides = [text for text in others if OVERRIDE.match(text) and not os.path.lexists(text)]
    options = RecipeOptions(stored.config_values(overrides), command)
    group = parser.add_argument_group(f"options of recipe={options.recipe}")
    group.conflict_handler = "resolve"
    for name, (option, keys, description) in options.declared.items():
        text = f"{' and '.join(keys)}: {option.help or description}".replace("%", "%%")
        group.add_argument(flag(name), dest=f"recipe_{name}", metavar=option.metavar, help=text)
    parser.epilog = "Options that you leave out take the run's values."
    args, unknown = parser.parse_known_intermixed_args(arguments)
    for typed in unknown[:1]:
        advice = suggest(typed, map(flag, options.declared)) if options.declared else "Remove it."
        raise InputError(
            f"'{parser.prog}' has no option {typed} for recipe={options.recipe}. {advice}"
        )
    args.stored, args.options = stored, options.declared
    for name, entry in options.declared.items():
        if entry.option.limits_memory:
            args.memory_advice = f"Give a smaller {flag(name)}."
    return args


def load_with_options(args: Namespace, overrides: Sequence[str]) -> "TrainedModel":
    from steadytrain.config.overrides import literal
    from steadytrain.inference.recipe_options import flag
    from steadytrain.inference.trained_model import TrainedModel

    given = {name: v for name in args.options if (v := getattr(args, f"recipe_{name}")) is not None}
    settings = [
        f"{key}={literal(value) if args.options[name].option.is_text else value}"
        for name, value in given.items()
        for key in args.options[name].keys
    ]
    trained = TrainedModel(args.stored, [*overrides, *settings])
    for name in given:
        if needed := args.options[name].option.needs:
            option, (key, *_), _ = args.options[needed]
            if reduce(getattr, key.split("."), trained.config) is None:
                fix = f"Add {flag(needed)} {option.metavar}."
                raise InputError(f"{flag(name)} has no effect without {key}. {fix}")
    return trained


def _positionals(arguments: list[str]) -> list[str]:
    found, remaining = list[str](), iter(arguments)
    for argument in remaining:
        if argument == "--" or not argument.startswith("-"):
            found += remaining if argument == "--" else [argument]
        elif "=" not in argument and not any(f.startswith(argument) for f in _TAKE_NO_VALUE):
            next(remaining, None)
    return found


def _is_model(run: Path) -> bool:
    from steadytrain.inference.stored_model import is_pretrained

    return run.exists() or is_pretrained(run)
