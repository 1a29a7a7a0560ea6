"""Charts as SVG. Titles and legends are in the page, so no user text gets into the SVG."""

import io
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

_COLOURS = ["#1f6fb5", "#e07b18", "#2e9147", "#c73535", "#8659b3"]
_COLOURS += ["#85564a", "#d563b4", "#6e6e6e", "#a3a31c", "#16a7b8"]
_MOST_POINTS, _MOST_MARKS, _FEW_POINTS = 600, 150, 25


@contextmanager
def _quiet_matplotlib() -> Iterator[None]:
    """It logs the building of its font cache."""
    logger = logging.getLogger("matplotlib")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class Line(NamedTuple):
    label: str
    colour: str
    points: Sequence[tuple[int, float]]


@dataclass
class Chart:
    title: str
    lines: list[Line]
    marks: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By colour, the steps at which to draw a rule."""
    may_be_log: bool = True

    def svg(self, last_step: int) -> str:
        return _drawn(self.title, lambda axes: self._draw(axes, max(last_step, 1)))

    def _draw(self, axes: Any, last_step: int) -> None:
        from matplotlib import ticker

        for line in self.lines:
            marker = "." if len(line.points) <= _FEW_POINTS else ""
            axes.plot(*_thinned(line.points).T, color=line.colour, marker=marker, lw=1.3)
        for colour, steps in self.marks.items():
            slots = {step * _MOST_MARKS // last_step: step for step in steps}
            across = axes.get_xaxis_transform()
            axes.vlines(list(slots.values()), 0, 1, colour, transform=across, lw=1, alpha=0.6)
        if self.may_be_log and _spans(100, [v for line in self.lines for _, v in line.points]):
            axes.set_yscale("log")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.set_xlim(0, last_step * 1.02)


@dataclass
class Scatter:
    """Scores by the value of a config key."""

    title: str
    points: Sequence[tuple[float, float | None]]
    """One without a score is a cross on the top edge."""

    def svg(self) -> str:
        return _drawn(self.title, self._draw)

    def _draw(self, axes: Any) -> None:
        scored = [(value, score) for value, score in self.points if score is not None]
        failed = [value for value, score in self.points if score is None]
        axes.plot(*zip(*scored, strict=True), "o", color=_COLOURS[0], markersize=4)
        across = axes.get_xaxis_transform()
        axes.plot(failed, [0.97] * len(failed), "x", color=_COLOURS[3], transform=across)
        if _spans(20, [value for value, _ in self.points]):
            axes.set_xscale("log")
        if _spans(100, [score for _, score in scored]):
            axes.set_yscale("log")


@_quiet_matplotlib()
def _drawn(title: str, draw: Callable[[Any], None]) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    style: Any = {"svg.fonttype": "none", "svg.hashsalt": title, "font.size": 9}
    with rc_context(style | {"text.usetex": False}):
        figure = Figure((4.4, 2.5))
        draw(axes := figure.add_axes((0.16, 0.11, 0.8, 0.85)))
        axes.minorticks_off()
        axes.xaxis.set_major_formatter("{x:.7g}")
        axes.yaxis.set_major_formatter("{x:.5g}")
        axes.grid(color="#e8e8e8")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
        text, no_metadata = io.StringIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text, format="svg", metadata=no_metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _spans(factor: float, values: Sequence[float]) -> bool:
    return max(values) > factor * min(values) > 0


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _thinned(points: Sequence[tuple[int, float]]) -> np.ndarray:
    """Keeps the lowest and highest point of each interval, so that no spike is lost."""
    table = np.array(points, float)
    if len(table) <= _MOST_POINTS:
        return table
    parts = np.array_split(table, _MOST_POINTS // 2)
    return np.concatenate([p[sorted({p[:, 1].argmin(), p[:, 1].argmax()})] for p in parts])
