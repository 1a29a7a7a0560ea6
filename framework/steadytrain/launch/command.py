"""`steadytrain train`: one run or a sweep, or the config that they would have."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log, run_job
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from steadytrain.config.compose import naming_the_key
from steadytrain.config.files import ConfigOptions
from steadytrain.config.overrides import is_for_hydra, parse
from steadytrain.config.projects import make_importable
from steadytrain.distributed.device import ParallelConfig
from steadytrain.distributed.process_group import all_have, joined
from steadytrain.distributed.ranks import Ranks
from steadytrain.errors import InputError, describe, suggest
from steadytrain.launch.composer import ComposedJob, Composer
from steadytrain.launch.hydra_job import as_job
from steadytrain.launch.slurm import as_rank, task_variables
from steadytrain.launch.sweep import Sweep
from steadytrain.launch.sweep_plan import SweepPlan, is_sweep
from steadytrain.launch.task import Abort, Callbacks, Task
from steadytrain.store.run_folder import made_folder

log = logging.getLogger(__name__)

_LOCAL_LAUNCHERS = ("basic", "joblib", "submitit_local")


class Command:
    def __init__(
        self, overrides: Sequence[str], options: ConfigOptions, multirun: bool, force: bool
    ) -> None:
        self._overrides, self._composer = list(overrides), Composer(options, force=force)
        files, self._plan = self._composer.files, None
        # A config file may ask for a sweep. The overrides that would be swept do not parse yet.
        fixed = [text for text in overrides if is_for_hydra(text) or not is_sweep(text)]
        if multirun or files.merge(files.split(fixed)[0]).hydra.mode == RunMode.MULTIRUN:
            self._plan = SweepPlan(self._composer, overrides)
        else:
            self._composer.use_stored_run(overrides)

    def run(self) -> int:
        """Returns the exit status."""
        job = self._plan.check_jobs() if self._plan else self._composer.job(self._overrides)
        with self._ranks(job.recipe.config.trainer) as ranks, _hydra_running():
            is_stale = self._composer.agree(job, ranks)
            _find_users_code(job.config)
            if self._plan:
                return Sweep(self._plan, ranks).run()
            return self._run_one(self._composer.job(self._overrides) if is_stale else job, ranks)

    def show_config(self, kind: str, package: str | None, resolve: bool) -> None:
        """A job's config is shown as validated, with every key. A grid shows each of its jobs."""
        shown = []
        for texts, number in self._jobs()[: 1 if kind == "hydra" else None]:
            values = {}
            if kind != "hydra":
                job = self._composer.job(texts, number)
                job.recipe.config.run.dir = job.given_dir  # a saved config must not pin a folder
                values = job.recipe.config.to_values()
            if kind != "job":
                values = _hydra_part(self._composer.compose(texts), number, resolve) | values
            shown.append(_text(values, package))
        print("---\n".join(shown), end="")

    def show_info(self, topic: str) -> None:
        files, (texts, _) = self._composer.files, self._jobs()[0]
        self._composer.compose(texts)  # so that a mistake is reported before any output
        picks, settings = files.split(texts)
        lines = [str(parse(text).input_line) for text in settings]
        added = [line if line.startswith("~") else f"++{line.lstrip('+')}" for line in lines]
        with _hydra_running(), files.hydra(picks) as loader:
            logging.getLogger().handlers = []  # Hydra prints through a handler of its own
            hydra: Any = GlobalHydra.instance().hydra
            hydra.show_info(
                topic, files.options.config_name, files.with_plus(picks, loader) + added
            )

    def _jobs(self) -> list[tuple[list[str], int | None]]:
        """The overrides of each, and its number in a sweep. One trial stands for a search."""
        if not self._plan:
            return [(self._overrides, None)]
        known = self._plan.known_jobs()[: None if self._plan.is_grid else 1]
        return [([*self._composer.for_hydra, *texts], n) for n, texts in enumerate(known)]

    def _run_one(self, job: ComposedJob, ranks: Ranks) -> int:
        config, events = job.config, {"config_name": self._composer.files.options.config_name}
        _check_unused_plugins(config.hydra)
        if config.hydra.output_subdir:  # Hydra would write there before `launch` has checked
            job.folder.check_fits(job.recipe.config)
        config.hydra.mode = RunMode.RUN
        configure_log(config.hydra.hydra_logging, config.hydra.verbose)
        task, callbacks = Task(job.recipe.higher_is_better, ranks.size > 1, job), Callbacks(config)
        context = HydraContext(self._composer, callbacks)  # type: ignore[arg-type]
        with made_folder(job.folder.path):
            callbacks.on_run_start(config=config, **events)
            returned = run_job(task, config, "hydra.run.dir", None, context)
            callbacks.on_run_end(config=config, job_return=returned, **events)
        return int(returned.return_value.status)

    @contextmanager
    def _ranks(self, config: ParallelConfig) -> Iterator[Ranks]:
        """Tasks of srun with one command train together. With different ones, each is alone."""
        with ExitStack() as stack:
            if variables := task_variables():
                with as_rank(variables):
                    size = variables["WORLD_SIZE"]
                    log.info("Waiting for srun's %s tasks. To train alone, set WORLD_SIZE=1.", size)
                    agree = stack.enter_context(all_have(self._fingerprint(), config))
                if agree:
                    stack.enter_context(as_rank(variables))
                else:
                    log.info("The tasks have different overrides, so each trains alone.")
            yield stack.enter_context(joined(config))

    def _fingerprint(self) -> str:
        text = repr((self._overrides, self._composer.files.options))
        text += repr([os.environ.get(name) for name in re.findall(r"oc\.env:(\w+)", text)])
        return hashlib.sha256(text.encode()).hexdigest()


@contextmanager
def _hydra_running() -> Iterator[None]:
    """Restores what Hydra's jobs and logging change, and words its plugins' failures."""
    root, current = logging.getLogger(), HydraConfig.instance()
    handlers, level, callers = root.handlers[:], root.level, current.cfg
    try:
        with naming_the_key():
            yield
    except Abort as abort:
        if abort.error:
            raise abort.error from abort.error.__cause__
        raise
    except HydraException as error:  # as from a plugin's or a callback's settings
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = f"\nThe cause: {describe(cause)}" if cause is not error else ""
        raise InputError(f"Hydra cannot go on: {error}{reason}") from None
    finally:
        root.handlers, current.cfg = handlers, callers
        root.setLevel(level)


def _check_unused_plugins(hydra: DictConfig) -> None:
    if (launcher := hydra.runtime.choices.get("hydra/launcher", "basic")) not in _LOCAL_LAUNCHERS:
        raise InputError(  # or the run would start on the login node
            f"hydra/launcher={launcher} has no effect without --multirun. Add that or, to train "
            "on this machine, hydra/launcher=basic."
        )
    picks = (
        (group, hydra.runtime.choices.get(group, "basic"))
        for group in ("hydra/launcher", "hydra/sweeper")
    )
    unused = [f"{group}={option}" for group, option in picks if option != "basic"]
    for setting in unused or ["hydra.sweeper.params"] * bool(hydra.sweeper.get("params")):
        log.warning("%s has no effect without --multirun. One run starts here.", setting)


def _find_users_code(config: DictConfig) -> None:
    """A console script does not import from the working folder by itself."""
    callbacks = [c for c in config.hydra.callbacks.values() if isinstance(c, DictConfig)]
    names = [
        config.hydra.sweeper.get("custom_search_space"),
        *(c.get("_target_") for c in callbacks),
    ]
    for name in filter(None, names):
        make_importable(str(name))


def _hydra_part(config: DictConfig, number: int | None, resolve: bool) -> dict[str, Any]:
    with open_dict(config.hydra):
        del config.hydra["help"], config.hydra["hydra_help"]
    if resolve:
        with naming_the_key(), as_job(config, number), read_write(config.hydra):
            config.hydra.job.num = number or 0  # the sweep's keys refer to it
            OmegaConf.resolve(config.hydra)
    return {"hydra": yaml.safe_load(OmegaConf.to_yaml(config.hydra))}


def _text(values: Any, package: str | None) -> str:
    """As Hydra prints a package: a section with its header, and a value bare."""
    parts = [] if package in (None, "_global_") else package.split(".")
    for part in parts:
        if not isinstance(values, dict) or part not in values:
            advice = suggest(part, values) if isinstance(values, dict) else "Leave it out."
            raise InputError(f"--package {package}: the config has no '{part}' there. {advice}")
        values = values[part]
    if not isinstance(values, dict | list):
        return f"{values}\n"
    header = f"# @package {package}\n" if parts else ""
    return header + yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
