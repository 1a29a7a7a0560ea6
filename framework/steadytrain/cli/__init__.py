"""The command line. Commands import torch only when they run, so that `--help` is instant."""

import argparse
import errno
import io
import logging
import sys
import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from steadytrain._util.process import discard
from steadytrain.cli import (
    cache,
    check,
    diagnose,
    evaluate,
    export,
    model_options,
    new,
    report,
    sample,
    train,
    transcribe,
)
from steadytrain.config.groups import SHIPPED_CONF, group_options
from steadytrain.errors import (
    InputError,
    MachineError,
    SteadytrainError,
    describe,
    is_out_of_memory,
    suggest,
)
from steadytrain.report.logs import console_log, is_main_process

log = logging.getLogger(__name__)

_COMMANDS = {
    "train": train,
    "check": check,
    "eval": evaluate,
    "transcribe": transcribe,
    "sample": sample,
    "diagnose": diagnose,
    "report": report,
    "export": export,
    "cache": cache,
    "new": new,
}
_INTERRUPTED, _PIPE_CLOSED = 130, 141
_BAD_PATH = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EACCES)
_TAKE_RECIPE_OPTIONS = ("sample", "transcribe", "eval")
_TO_SAVE_MEMORY = {"sample": "For smaller batches, add trainer.accumulate=8."}
# If the main process has the same error, it reports it, and torchrun ends the others by then.
_WAIT_FOR_MAIN_SECONDS = 5


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See '{self.prog} --help'.")


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a transcript in an ASCII locale
    with console_log():
        try:
            return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        except SteadytrainError as error:
            if not is_main_process():
                time.sleep(_WAIT_FOR_MAIN_SECONDS)
            log.error("%s", error)
            return error.exit_status
        except KeyboardInterrupt:
            log.error("Interrupted.")
            return _INTERRUPTED
        except BrokenPipeError:  # as after `| head`
            discard(sys.stdout)
            return _PIPE_CLOSED


def _dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_overview())
        return 0
    if arguments == ["--version"]:
        print("steadytrain", version("steadytrain"))
        return 0
    name, *rest = arguments
    if name not in _COMMANDS:
        raise InputError(f"There is no command '{name}'. {suggest(name, _COMMANDS)}")
    command = _COMMANDS[name]
    parser = _Parser(
        prog=f"steadytrain {name}",
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(parser)
    args = argparse.Namespace()
    try:
        if name in _TAKE_RECIPE_OPTIONS:
            args = model_options.parse(parser, name, rest)
        else:
            args = parser.parse_intermixed_args(rest)
        return command.run(args)
    except Exception as error:
        if is_out_of_memory(error):
            advice = _TO_SAVE_MEMORY.get(name, "Free some, or use a machine with more.")
            advice = getattr(args, "memory_advice", None) or advice
            raise MachineError(
                f"Out of memory. {advice} The error was: {describe(error)}"
            ) from None
        if isinstance(error, OSError) and error.errno in _BAD_PATH and error.filename:
            raise InputError(f"Cannot use {error.filename}: {error.strerror}.") from None
        raise


def _overview() -> str:
    commands = "\n".join(f"  {name:<12}{module.__doc__}" for name, module in _COMMANDS.items())
    recipes = group_options(SHIPPED_CONF)["recipe"]
    starts = "\n".join(f"  steadytrain train recipe={name}" for name in recipes)
    return f"""usage: steadytrain COMMAND ...

Train speech and diffusion models, with each cure for NaN a config flag.

commands:
{commands}

Start with one of these. Each runs as it is, or names the keys that it needs:
{starts}

'steadytrain COMMAND --help' lists a command's options, and 'steadytrain --version' the release.
'steadytrain sample RUN --help' also lists those of the run's recipe; so do transcribe and eval.
Exit status: 0 done, 2 bad config or data, 3 training could not go on."""
