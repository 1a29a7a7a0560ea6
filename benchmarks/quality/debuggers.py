"""The tests' field cases, put to the doctor, to `detect_anomaly` and to the transformers debugger.

Prints a Markdown table. Needs the `benchmarks` extra, and downloads five small models.
"""

import argparse
import contextlib
import io
import re
import statistics
import warnings
from collections.abc import Callable

import torch
from transformers.debug_utils import DebugUnderflowOverflow

from field import half_precision, healthy, samples, scoring, silent, weights  # noqa: F401
from field.case import CASES, Case

Marks = dict[str, bool]
COLUMNS = ("detects", "operation", "module", "sample", "cure", "quiet")


def detect_anomaly(case: Case) -> Marks:
    with torch.autograd.detect_anomaly():
        message = _error_of(case)
    nodes = re.findall(r"Function '(\w+?)Backward\d*' returned nan", message)
    op = (case.op or "").replace("_", "").replace(".*", "")
    return _marks(case, message, operation=any(re.fullmatch(op, n, re.IGNORECASE) for n in nodes))


def transformers_debugger(case: Case) -> Marks:
    DebugUnderflowOverflow(case.model)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        message = _error_of(case)
    # It stops in the first module with a bad value, and prints that one last.
    names = re.findall(r"^ {18}(\S*) \w+$", printed.getvalue(), re.MULTILINE)
    is_right = bool(case.module and names and names[-1].endswith(case.module))
    return _marks(case, message, module=is_right)


def _error_of(case: Case) -> str:
    try:
        scoring.plain_step(case, case.batch, case.loss_scale)
    except Exception as error:  # a tool's alarm, or its own failure on this model
        return f"{type(error).__name__}: {error}"
    return ""


def _marks(case: Case, error: str, **named: bool) -> Marks:
    is_alarm = bool(re.search("returned nan|inf/nan detected", error))
    if case.is_healthy:
        return {"quiet": not error}
    return {"detects": is_alarm} | {name: is_alarm and is_right for name, is_right in named.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of cases; by default all")
    parser.add_argument("--verbose", action="store_true", help="print the doctor's reports")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    others: list[Callable[[Case], Marks]] = [detect_anomaly, transformers_debugger]
    rows, replays = [], []
    for name in args.names or CASES:
        report = scoring.diagnose(case := CASES[name]())
        rows.append([scoring.marks(case, report), *(tool(CASES[name]()) for tool in others)])
        replays.append(report.replays)
        wrong = ", ".join(mark for mark, is_right in rows[-1][0].items() if not is_right)
        print(f"{name:26} {report.replays:2} replays  {f'wrong: {wrong}' if wrong else 'right'}")
        print(*[report, rows[-1][1:], ""] * args.verbose, sep="\n", end="", flush=True)
    print("\n| | Cases | The doctor | `detect_anomaly` | transformers |\n|---|---|---|---|---|")
    for column in COLUMNS:
        asked = [row for row in rows if column in row[0]]
        totals = [sum(row[tool].get(column, False) for row in asked) for tool in range(3)]
        print(f"| {column} | {len(asked)} | {' | '.join(map(str, totals))} |")
    right = sum(all(row[0].values()) for row in rows)
    print(f"\nThe doctor is wholly right on {right} of {len(rows)}.")
    print(f"Replays: a median of {statistics.median(replays):g}, and at most {max(replays)}.")


if __name__ == "__main__":
    main()
