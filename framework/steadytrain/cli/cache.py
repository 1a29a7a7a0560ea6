"""Show the size of the caches of latents and other results, or clear them."""

import os
import shutil
from argparse import ArgumentParser, Namespace

from steadytrain._util.paths import cache_folder
from steadytrain.errors import InputError, printable, suggest

_NOT_A_RESULT = "own_code"  # the record of whose code may run cannot be computed again


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these caches")
    parser.add_argument(
        "--clear", action="store_true", help="remove them; a run computes what it needs again"
    )


def run(args: Namespace) -> int:
    root = cache_folder("")
    folders = {f.name: f for f in sorted(root.glob("*")) if f.is_dir() and f.name != _NOT_A_RESULT}
    for name in set(args.names) - set(folders):
        advice = suggest(name, folders) if folders else "There is none."
        raise InputError(f"{root} has no cache '{name}'. {advice}")
    for name in dict.fromkeys(args.names or folders):
        folder = folders[name]
        size = sum(file.stat().st_size for file in folder.glob("**/*") if file.is_file())
        if args.clear:
            for part in folder.iterdir():  # the folder itself may be a link to a larger disk
                (shutil.rmtree if part.is_dir() else os.remove)(part)
        print(printable(f"{'Removed ' * args.clear}{size / 1e6:10,.1f} MB  {folder}"))
    if not folders:
        print(printable(f"{root} holds no cache."))
    return 0
