"""Put the page together. The template escapes all text."""

import functools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import yaml

from steadytrain._util.files import write_text
from steadytrain.config.changes import flatten
from steadytrain.doctor.report import Report
from steadytrain.errors import printable
from steadytrain.report import samples
from steadytrain.report.charts import Chart, Line, Scatter, colour
from steadytrain.report.history import History, read_histories, recipe_charts
from steadytrain.report.summary import badness, describe_outcome, monitored

_MARKS = {"skipped": "#d33030", "spike": "#e8a200", "healed": "#19a34a", "rollback": "#8a3ffc"}
_MARKS |= {"diverged": "#1c2128"}
_TITLES = {
    "train/grad_norm": "Gradient norm",
    "train/lr": "Learning rate",
    "train/loss_scale": "Loss scale",
    "time/samples_per_second": "Throughput, samples a second",
}
_LINEAR = ("train/lr", "time/samples_per_second")
_COUNTS = ("skipped_steps", "spikes", "rollbacks", "zeroed_samples", "unreadable_samples")
_RARE_EVENTS = ("healed", "rollback", "diverged", "collapsed")
_MOST_EVENTS = 200
_MOST_KEYS = 8


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = lambda v: f"{v:,}" if isinstance(v, int) else f"{v:.4g}"
    environment.filters["command"] = shlex.join
    return environment.get_template("page.html")


def write_report(paths: Sequence[Path], out: Path, with_audio: bool = False) -> None:
    runs = read_histories(paths)
    steps = (row["step"] for run in runs for row in (*run.metrics[-1:], *run.events))
    page = _template().render(
        runs=[_details(run, colour(number), with_audio) for number, run in enumerate(runs)],
        charts=[chart for chart in _charts(runs) if chart.lines],
        last_step=max(steps, default=0),
        marks={kind: c for kind, c in _MARKS.items() if any(_steps(run, kind) for run in runs)},
        differences=(differences := _differences(runs)),
        ranking=ranking(runs, differences),
        metric_names=list(dict.fromkeys(key for run in runs for key in run.summary["metrics"])),
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    write_text(printable(page), out)


def _details(run: History, run_colour: str, with_audio: bool) -> dict[str, Any]:
    last = run.metrics[-1] if run.metrics else {}
    counts = {name: run.summary.get(name, last.get(f"train/{name}", 0)) for name in _COUNTS}
    incidents = run.incidents()
    for incident in incidents:
        report = Report.from_dict(incident)
        incident |= {"origin": report.origin, "blamed": report.describe_samples(_MOST_EVENTS)}
    # The rare kinds first, so that a flood of skipped steps cannot push them out.
    events = sorted(run.events, key=lambda event: event["kind"] not in _RARE_EVENTS)
    return vars(run) | {
        "colour": run_colour,
        "counts": counts,
        "outcome": run.outcome,
        "outcome_text": describe_outcome(run.summary) if run.outcome else "",
        "incidents": incidents,
        "shown_events": sorted(events[:_MOST_EVENTS], key=lambda event: event["step"]),
        "launches": run.folder.stored_launches(),
        "worst": samples.worst_utterances(run.folder.results, with_audio),
        "previews": samples.previews(run.folder.previews),
        "config_text": yaml.safe_dump(run.config, sort_keys=False, allow_unicode=True),
    }


def _charts(runs: list[History]) -> Iterator[Chart]:
    marks = {c: [step for run in runs for step in _steps(run, kind)] for kind, c in _MARKS.items()}
    marks = {mark_colour: steps for mark_colour, steps in marks.items() if steps}

    def chart(title: str, lines: list[Line], may_be_log: bool = True) -> Chart:
        return Chart(title, [line for line in lines if line.points], marks, may_be_log)

    def across_runs(key: str, title: str, may_be_log: bool = True) -> Chart:
        lines = [Line("", colour(number), run.series(key)) for number, run in enumerate(runs)]
        return chart(title, lines, may_be_log)

    def within_run(keys: dict[str, str], title: str) -> Chart:
        series = enumerate((label, runs[0].series(key)) for key, label in keys.items())
        lines = [Line(label, colour(number), points) for number, (label, points) in series]
        return chart(title, lines)

    if len(runs) == 1:
        yield within_run({"train/loss": "training", "valid/loss": "validation"}, "Loss")
    else:
        yield across_runs("train/loss", "Training loss")
        yield across_runs("valid/loss", "Validation loss")
    yield from (across_runs(key, title) for key, title in _metric_titles(runs).items())
    yield from (across_runs(key, title, key not in _LINEAR) for key, title in _TITLES.items())
    if len(runs) == 1:
        blocks = {key: key.partition("/")[2] for key in runs[0].keys("headroom/")}
        yield within_run(blocks, "fp16 headroom by block")
    else:
        lines = [Line("", colour(n), _least_headroom(run)) for n, run in enumerate(runs)]
        yield chart("Least fp16 headroom", lines)


def _metric_titles(runs: list[History]) -> dict[str, str]:
    """By metric: each validation metric that no recipe hides, and those that a recipe adds."""
    titles: dict[str, str | None] = {
        key: f"Validation {key.removeprefix('valid/')}"
        for run in runs
        for key in run.keys("valid/")
        if key != "valid/loss" and not key.endswith("_samples")
    }
    for run in runs:
        titles |= recipe_charts(run)
    return {key: title for key, title in titles.items() if title}


def _least_headroom(run: History) -> list[tuple[int, float]]:
    keys = run.keys("headroom/")
    rows = ((row["step"], [row[key] for key in keys if key in row]) for row in run.metrics)
    return [(step, min(values)) for step, values in rows if values]


def _steps(run: History, kind: str) -> list[int]:
    return [event["step"] for event in run.events if event["kind"] == kind]


def _differences(runs: list[History]) -> dict[str, list[str]]:
    """The keys in which the configs differ, each with every run's value."""
    configs = [dict(flatten(run.config)) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key != "run.dir")
    values = {key: [str(config.get(key, "")) for config in configs] for key in keys}
    return {key: each for key, each in values.items() if len(set(each)) > 1}


@dataclass
class Ranking:
    metric: str
    higher_is_better: bool
    keys: list[str]
    """Those in which the configs differ."""
    rows: list[dict[str, Any]]
    """Best first: each run's `number`, `score`, and `values` of the keys."""
    charts: list[Scatter]

    @property
    def best_overrides(self) -> list[str]:
        pairs = zip(self.keys, self.rows[0]["values"], strict=True)
        return [f"{key}={value}" for key, value in pairs if value != ""]  # its config may lack one


def ranking(runs: Sequence[History], varied: Mapping[str, Any]) -> Ranking | None:
    """None unless there are several runs with one monitored metric, and one has finished."""
    summaries = [run.summary for run in runs]
    goals = {(s["monitor"], s["higher_is_better"]) for s in summaries if "monitor" in s}
    scores = list(map(monitored, summaries))
    is_unknown = any(s["status"] == "finished" and "monitor" not in s for s in summaries)
    if len(runs) < 2 or len(goals) > 1 or is_unknown or all(score is None for score in scores):
        return None
    keys = list(varied) if len(varied) <= _MOST_KEYS else []
    configs = [dict(flatten(run.config)) for run in runs]
    rows = [
        {"number": n, "score": scores[n], "values": [configs[n].get(key, "") for key in keys]}
        for n in sorted(range(len(runs)), key=lambda n: badness(summaries[n]))
    ]
    ended = [n for n, s in enumerate(summaries) if s["status"] in ("finished", "failed")]
    charts = [
        Scatter(key, [(configs[n][key], scores[n]) for n in ended])
        for key in keys
        if all(type(config.get(key)) in (int, float) for config in configs)
    ]
    return Ranking(*goals.pop(), keys, rows, charts)
