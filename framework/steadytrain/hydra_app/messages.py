"""What `steadytrain train` prints when a job ends."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from steadytrain.current_job import in_launch_folder
from steadytrain.store.run_folder import describe_outcome


def closing_words(summary: dict[str, Any], run_dir: Path, next_command: list[str]) -> str:
    counted = ["skipped_steps", "spikes", "rollbacks"]
    counted += ["zeroed_samples", "unreadable_samples", "clamped_values"]
    figures = summary["metrics"] | {name: summary[name] for name in counted if summary[name]}
    figures = {name: round(value, 4) for name, value in figures.items()} | summary.get("notes", {})
    width = max(map(len, figures), default=0)
    lines = [f"Finished {summary['step']} steps in {summary['minutes']:.1f} minutes: {run_dir}"]
    lines += [f"  {name:<{width}}  {value}" for name, value in figures.items()]
    lines += [f"  stopped early: {summary['stopped']}"] if summary.get("stopped") else []
    lines += [f"  healed at step {h['step']}: {shlex.join(h['cure'])}" for h in summary["healed"]]
    lines += [
        f"  rescued at step {r['step']}: back to step {r['to']}, with optim.lr={r['lr']:g}"
        for r in summary.get("rescues", ())
    ]
    if "outcome" in summary:  # release 0.1.0 stored none
        lines += ["", f"Outcome: {describe_outcome(summary)}"]
    if summary["examples"]:
        lines += ["", *(f"  {line}" for line in summary["examples"])]
    if summary["preview"]:
        lines += ["", f"Samples: {run_dir / summary['preview']}"]
    with in_launch_folder():
        has_report = (run_dir / "report.html").is_file()
    if has_report:
        lines += ["", f"Report: {run_dir / 'report.html'}"]
    return "\n".join([*lines, "", f"Next: {command_line(*next_command)}"])


def command_line(*arguments: str) -> str:
    """Ready to paste, also where the virtual environment is not active."""
    program = Path(sys.argv[0])
    is_off_path = program.name == "steadytrain" and not shutil.which("steadytrain")
    return shlex.join(
        [str(short_path(program.absolute())) if is_off_path else "steadytrain", *arguments]
    )


def short_path(path: Path) -> Path:
    with in_launch_folder():
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
