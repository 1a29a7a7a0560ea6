"""Runs in order of their monitored metric, as the result of a sweep or a search."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from steadytrain.config.changes import flatten
from steadytrain.html_report.charts import Scatter
from steadytrain.html_report.history import History
from steadytrain.store.run_folder import badness, monitored

_MOST_KEYS = 8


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
