"""Write one HTML page about a run, or one that compares runs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from steadytrain.cli.options import add_force, path_argument
from steadytrain.errors import InputError, printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=path_argument, metavar="RUN", help="or a sweep's folder"
    )
    parser.add_argument(
        "--out",
        type=path_argument,
        metavar="FILE",
        help="by default RUN/report.html, or ./report.html",
    )
    parser.add_argument(
        "--audio", action="store_true", help="copy the worst utterances' recordings into the page"
    )
    add_force(parser)


def run(args: Namespace) -> int:
    from steadytrain._util.outputs import Outputs
    from steadytrain.report.history import run_folders
    from steadytrain.report.page import write_report
    from steadytrain.store.run_folder import RunFolder, is_report

    folders = run_folders(args.runs)
    out = args.out or (args.runs[0] if len(args.runs) == 1 else Path()) / "report.html"
    out = out / "report.html" if out.is_dir() else out
    inputs = [path for folder in folders for path in RunFolder(folder).contents()]
    try:
        Outputs(inputs, args.force).check(out, is_report(out))
        write_report(folders, out, args.audio)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Give another --out.") from None
    print(printable(f"Wrote {out}"))
    return 0
