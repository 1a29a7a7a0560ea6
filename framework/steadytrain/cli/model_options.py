"""Parse a command whose options depend on the recipe of its RUN argument."""

import re
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Sequence
from functools import reduce
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadytrain.errors import InputError

if TYPE_CHECKING:
    from steadytrain.inference.recipe_options import RecipeOptions
    from steadytrain.inference.trained_model import TrainedModel

OVERRIDE = re.compile(r"[a-z]+(\.\w+)+=")
# These give way to a recipe's own option of the same name, so they are not the parser's.
_UNLESS_THE_RECIPES = {
    "sample": {
        "--prompt": ("TEXT", "for a text-to-image model to draw; may be repeated"),
        "--class": ("NAME", "draw only this class; may be repeated"),
    },
    "transcribe": {
        "--format": ("srt|vtt", "write subtitles"),
        "--out": ("DIR", "gets a subtitle file for each audio file"),
    },
}
_FLAG = re.compile(r"(--[A-Za-z][\w-]*)(=.*)?", re.DOTALL)


class _Collect(Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        namespace.recipe_options = [*namespace.recipe_options, (flag, value)]


def parse(parser: ArgumentParser, command: str, arguments: list[str]) -> Namespace:
    """The recipe is not known until RUN is, so each unknown flag is collected with one value."""
    options = list(takewhile("--".__ne__, arguments))
    own = [flag for action in parser._actions for flag in action.option_strings]
    typed = dict.fromkeys(match[1] for match in map(_FLAG.fullmatch, options) if match)
    unknown = [flag for flag in typed if not any(known.startswith(flag) for known in own)]
    parser.set_defaults(recipe_options=[], memory_advice=None)
    for flag in unknown:
        parser.add_argument(flag, action=_Collect, dest="recipe_options", help=SUPPRESS)
    if {"-h", "--help"} & set(options):
        rest = [argument for argument in arguments if argument not in ("-h", "--help")]
        parser.epilog = _epilog(parser, command, rest)
        for flag, (metavar, text) in _UNLESS_THE_RECIPES.get(command, {}).items():
            if flag in unknown or flag not in parser._option_string_actions:
                parser._optionals.conflict_handler = "resolve"
                parser.add_argument(flag, metavar=metavar, help=text)
        print(parser.format_help(), end="")
        parser.exit()
    try:
        return parser.parse_intermixed_args(arguments)
    except InputError as error:
        if not unknown:
            raise
        raise InputError(
            f"{error} Options that it does not list ({', '.join(unknown)}) go to the recipe, and "
            "take one value each."
        ) from None


def load_with_options(args: Namespace, command: str, overrides: Sequence[str]) -> "TrainedModel":
    """Also sets `args.lists`, the values by flag of `--prompt` and the like, and
    `args.memory_advice`, if one of the recipe's options limits memory."""
    from steadytrain.config.overrides import literal
    from steadytrain.inference.recipe_options import RecipeOptions, flag
    from steadytrain.inference.stored_model import StoredModel
    from steadytrain.inference.trained_model import TrainedModel

    stored = StoredModel(args.run)
    options = RecipeOptions(stored.config_values(overrides), command)
    for name, entry in options.declared.items():
        if entry.option.limits_memory:
            args.memory_advice = f"Give a smaller {flag(name)}."
    args.lists = {typed: [] for typed in _UNLESS_THE_RECIPES.get(command, ())}
    given = {}
    for typed, value in args.recipe_options:
        if typed in args.lists and not options.has_flag(typed):
            args.lists[typed].append(value)
        else:
            name = options.name_of_flag(typed)
            is_text = name in options.declared and options.declared[name].option.is_text
            given[name] = literal(value) if is_text else value
    settings = [f"{key}={value}" for name, value in given.items() for key in options.keys_of(name)]
    trained = TrainedModel(stored, [*overrides, *settings])
    for name in given:
        _check_needs(name, options, trained.config.to_values())
    return trained


def _check_needs(name: str, options: "RecipeOptions", values: dict[str, Any]) -> None:
    from steadytrain.inference.recipe_options import flag

    if name not in options.declared or not (needed := options.declared[name].option.needs):
        return
    entry = options.declared[needed]
    if reduce(dict.__getitem__, entry.keys[0].split("."), values) is None:
        raise InputError(
            f"{flag(name)} has no effect without {entry.keys[0]}. "
            f"Add {flag(needed)} {entry.option.metavar}."
        )


def _epilog(parser: ArgumentParser, command: str, arguments: list[str]) -> str:
    args = _parsed_leniently(parser, arguments)
    if args.run is None or not (args.run.exists() or _is_hub_name(args.run)):
        return f"The recipe adds options of its own. '{parser.prog} RUN --help' lists them."
    from steadytrain.inference.recipe_options import RecipeOptions, flag
    from steadytrain.inference.stored_model import StoredModel

    values = StoredModel(args.run).config_values(list(filter(OVERRIDE.match, arguments)))
    group = parser.add_argument_group(f"options of recipe={values['recipe']['name']}")
    declared = RecipeOptions(values, command).declared
    for name, (option, keys, description) in declared.items():
        text = f"{' and '.join(keys)}: {option.help or description}".replace("%", "%%")
        group.conflict_handler = "resolve"  # the flag may have been typed beside --help
        group.add_argument(flag(name), metavar=option.metavar, help=text)
    return "Options that you leave out take the run's values."


def _is_hub_name(run: Path) -> bool:
    from steadytrain.inference.hub_models import is_pretrained

    return is_pretrained(run)


def _parsed_leniently(parser: ArgumentParser, arguments: list[str]) -> Namespace:
    required = [action for action in parser._actions if action.required]
    for action in required:
        action.required = False
    try:
        return parser.parse_known_intermixed_args(arguments)[0]
    finally:
        for action in required:
            action.required = True
