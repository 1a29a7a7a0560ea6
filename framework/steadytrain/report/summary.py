"""A run's summary.json, in words."""

import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadytrain.store.run_folder import RunFolder


def monitored(summary: Mapping[str, Any]) -> float | None:
    """A finished run's monitored metric."""
    return summary["metrics"].get(summary["monitor"]) if summary["status"] == "finished" else None


def competing_score(summary: Mapping[str, Any]) -> float | None:
    """None also for a model without output, whose error rate can be lower than a beginner's."""
    return None if summary["has_no_output"] else monitored(summary)


def describe_outcome(summary: Mapping[str, Any]) -> str:
    outcome, blow_up = summary["outcome"], summary["blow_up"]
    if summary["collapse"] and not blow_up:
        return f"{outcome}. {summary['collapse']}"
    if not blow_up:
        return f"{outcome}. {_comparison(summary)}".removesuffix(". ")
    text = f"{outcome}. Training blew up and did not recover: {blow_up['reason']}."
    if lr := blow_up["lr_to_try"]:
        text += f" Start a new run with optim.lr={lr:g}"
        text += "." if summary["rescues"] else ", or with stability.heal=true."
    return text


def _comparison(summary: Mapping[str, Any]) -> str:
    name, outcome = summary["monitor"], summary["outcome"]
    before, score = summary["before_training"].get(name), monitored(summary)
    if score is None:
        return ""
    text = f"{name} is {score:.4g}"
    text += "." if before is None else f", and was {before:.4g} before training."
    chance, sign = summary["chance"], -1 if summary["higher_is_better"] else 1
    if outcome == "worse":
        text += " Training has made the model worse. Try a lower optim.lr, or more data."
    elif outcome == "no_progress" and chance is not None and sign * (score - chance) >= 0:
        text += " That is no better than saying nothing, or guessing. Train for longer."
    return text


def badness(summary: Mapping[str, Any] | None) -> float:
    """Sorts runs from the best to those that have no score."""
    if not summary or (score := competing_score(summary)) is None:
        return math.inf
    return -score if summary["higher_is_better"] else score


def closing_words(summary: dict[str, Any], run_dir: Path, next_command: str) -> str:
    """What `steadytrain train` prints when a run has finished."""
    counted = ["skipped_steps", "spikes", "rollbacks"]
    counted += ["zeroed_samples", "unreadable_samples", "clamped_values"]
    figures = summary["metrics"] | {name: summary[name] for name in counted if summary[name]}
    figures = {name: round(value, 4) for name, value in figures.items()} | summary["notes"]
    width = max(map(len, figures), default=0)
    lines = [f"Finished {summary['step']} steps in {summary['minutes']:.1f} minutes: {run_dir}"]
    lines += [f"  {name:<{width}}  {value}" for name, value in figures.items()]
    lines += [f"  stopped early: {summary['stopped']}"] if summary["stopped"] else []
    lines += [f"  healed at step {h['step']}: {shlex.join(h['cure'])}" for h in summary["healed"]]
    lines += [
        f"  rescued at step {r['step']}: back to step {r['to']}, with optim.lr={r['lr']:g}"
        for r in summary["rescues"]
    ]
    if summary["outcome"]:
        lines += ["", f"Outcome: {describe_outcome(summary)}"]
    if summary["examples"]:
        lines += ["", *(f"  {line}" for line in summary["examples"])]
    if summary["preview"]:
        lines += ["", f"Samples: {run_dir / summary['preview']}"]
    if (report := RunFolder(run_dir).report).is_file():
        lines += ["", f"Report: {report}"]
    return "\n".join([*lines, "", f"Next: {next_command}"])
