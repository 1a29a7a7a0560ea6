"""Hydra's process-wide state. The caller may be a Hydra application itself, so it is restored."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf, read_write

from steadytrain._util.paths import local_path


@contextmanager
def hydra_1_3() -> Iterator[None]:
    state = version.VersionBase.instance()
    callers = state.version_base
    version.setbase("1.3")
    if not OmegaConf.has_resolver("hydra"):
        setup_globals()
    try:
        yield
    finally:
        state.version_base = callers


@contextmanager
def as_job(config: DictConfig, number: int | None = None) -> Iterator[None]:
    """Gives `${hydra:...}` the values of this job, ahead of its launch. `number` is in a sweep.

    Inside the caller's own Hydra job, `${hydra:...}` keeps that job's values.
    """
    hydra, current = config.hydra, HydraConfig.instance()
    if number is not None:
        hydra.job.num = hydra.job.id = number
    callers = current.cfg
    try:
        if callers is None:
            current.set_config(config)
        parts = [hydra.run.dir] if number is None else [hydra.sweep.dir, hydra.sweep.subdir]
        with read_write(hydra.runtime):
            hydra.runtime.output_dir = os.path.abspath(Path(*parts))  # noqa: PTH100
        if callers is None:
            current.set_config(config)  # it holds a copy
        yield
    finally:
        current.cfg = callers


def is_in_job() -> bool:
    """A caller may also set `HydraConfig` by hand, with no job and so no folder."""
    return HydraConfig.initialized() and "output_dir" in HydraConfig.get().runtime  # type: ignore[operator]


def runtime_path(hydra: Any, key: str) -> Path:
    """`cwd` or `output_dir`. Hydra stores them unescaped, so they must not be interpolated."""
    values: Any = OmegaConf.to_container(hydra.runtime)
    return local_path(values[key])


def stop_clock(config: DictConfig, time: datetime) -> None:
    """Makes each `${now:...}` this time, so that all ranks and all requeues agree on a folder."""
    OmegaConf.get_cache(config)["now"] = _Times(time)


class _Times(dict[tuple[str, ...], str]):
    def __init__(self, time: datetime) -> None:
        self._time = time

    def __missing__(self, arguments: tuple[str, ...]) -> str:
        return self._time.strftime(arguments[0].strip("'\""))
