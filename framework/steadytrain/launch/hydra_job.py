"""The job of a config that Hydra has composed: its folder, its clock, and Hydra's state."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from steadytrain._util.paths import local_path
from steadytrain._util.process import environment_kept
from steadytrain.config.compose import amend, resolved
from steadytrain.config.overrides import key_of
from steadytrain.config.search_path import unresolved
from steadytrain.config.trust import remember_own_code
from steadytrain.launch.job import Job
from steadytrain.recipe import load_recipe


def job_of(config: DictConfig | dict[str, Any], overrides: Sequence[str] = ()) -> Job:
    """Inside a Hydra job, the run goes to that job's folder. `overrides` are set on `config`."""
    with in_launch_folder():
        values = amend(resolved(config), overrides) if overrides else resolved(config)
        recipe = load_recipe(values)
        remember_own_code(values)
    run = recipe.config.run
    if not _is_in_job():
        is_new = run.dir is None
        run.dir = run.dir or Path(
            f"runs/{recipe.config.recipe.name}-{datetime.now():%Y%m%d-%H%M%S}"
        )
        return Job(recipe, overrides, has_new_folder=is_new)
    hydra: Any = HydraConfig.get()
    typed, in_sweep = unresolved(hydra.overrides)["task"], hydra.mode == RunMode.MULTIRUN
    run.dir = job_folder(run.dir, hydra, in_sweep)
    # A job cannot tell which of its overrides are swept, so its folder must agree with all.
    swept = [key for key in map(key_of, typed) if in_sweep and not key.startswith("run.")]
    return Job(recipe, [*typed, *overrides], swept_keys=swept)


def job_folder(given: Path | None, hydra: Any, in_sweep: bool) -> Path:
    """`given` is `run.dir`. In a sweep, it holds the folders of the jobs."""
    hydras = runtime_path(hydra, "output_dir")
    if given is None:
        return hydras
    is_jobs_own = not in_sweep or Path(os.path.normpath(given)).is_relative_to(hydras)
    return given if is_jobs_own else given / str(hydra.sweep.subdir)


def in_launch_folder() -> AbstractContextManager[None]:
    """Paths are relative to where the command was typed, even under `hydra.job.chdir`."""
    return chdir(runtime_path(HydraConfig.get(), "cwd")) if _is_in_job() else nullcontext()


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
        with environment_kept():
            os.environ.update(hydra.job.env_set)
            yield
    finally:
        current.cfg = callers
        OmegaConf.set_readonly(hydra, False)  # `set_config` has set it


def runtime_path(hydra: Any, key: str) -> Path:
    """`cwd` or `output_dir`. Hydra stores them unescaped, so they must not be interpolated."""
    return local_path(unresolved(hydra.runtime)[key])


def stop_clock(config: DictConfig, time: datetime) -> None:
    """Makes each `${now:...}` this time, so that all ranks and all requeues agree on a folder."""
    OmegaConf.get_cache(config)["now"] = _Times(time)


class _Times(dict[tuple[str, ...], str]):
    def __init__(self, time: datetime) -> None:
        self._time = time

    def __missing__(self, arguments: tuple[str, ...]) -> str:
        return self._time.strftime(arguments[0].strip("'\""))


def _is_in_job() -> bool:
    """A caller may also set `HydraConfig` by hand, with no job and so no folder."""
    return HydraConfig.initialized() and "output_dir" in HydraConfig.get().runtime  # type: ignore[operator]
