"""Run many commands in one launch of torchrun, which takes longer than they do."""

import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

from pytest import MonkeyPatch

import plain_loops
from shortcuts import take_shortcuts
from steadytrain import cli
from steadytrain.cli import main
from steadytrain.distributed.process_group import joined
from steadytrain.html_report.charts import Chart
from steadytrain.schema import TrainerConfig

if __name__ == "__main__":
    Chart.svg = lambda chart, last_step: ""  # as in conftest.py
    MonkeyPatch().setattr(cli, "_WAIT_FOR_MAIN_SECONDS", 0)
    take_shortcuts()
    plan, results = Path(sys.argv[1]), {}
    with joined(TrainerConfig(max_steps=1, timeout_minutes=2, device=sys.argv[2])) as ranks:
        for name, arguments in json.loads(plan.read_text()).items():
            with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
                try:
                    status = main(arguments)
                except LookupError:  # as `rigs.Raise` raises
                    status = 1
            results[name] = [status, out.getvalue(), err.getvalue()]
        results["plain loops"] = plain_loops.run_all(ranks.rank, plan.parent)
        plan.with_name(f"rank{ranks.rank}.json").write_text(json.dumps(results))
