"""Train a recipe, or resume a run."""

import logging
import shlex
import shutil
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadytrain.cli.options import add_force, path_argument
from steadytrain.config.groups import SHIPPED_CONF, group_options
from steadytrain.errors import (
    InputError,
    MachineError,
    SteadytrainError,
    TrainingError,
    describe,
    printable,
)
from steadytrain.metrics.streams import outliving_the_console

if TYPE_CHECKING:
    from steadytrain.distributed.ranks import Ranks
    from steadytrain.recipe import Recipe

log = logging.getLogger(__name__)

_EXAMPLES = """examples:
  steadytrain train recipe=asr_ctc data.train=train.jsonl trainer.max_minutes=30
  steadytrain train recipe=dit trainer.precision=fp16 stability.inf_check=warn
  steadytrain train recipe=dit optim.lr=1e-3,3e-3 --multirun
  steadytrain train recipe=dit --cfg job      show every key and its value
  steadytrain train run.dir=runs/mine         resume a run with its stored config
  torchrun --nproc-per-node 8 -m steadytrain train recipe=dit trainer.strategy=fsdp

common keys:
  run.dir  seed  data.train  data.valid  data.test  data.root  optim.lr
  trainer.max_steps  trainer.max_epochs  trainer.max_minutes
  trainer.precision  trainer.accumulate

stability flags, each as stability.FLAG=VALUE:
  fp32_residual  fp32_modulation  fp32_norm  zero_infinity  grad_clamp
  inf_check  fp32_modules  clip_norm  on_bad_step  max_bad_steps  heal
  spike_factor  max_rollbacks"""


def add_arguments(parser: ArgumentParser) -> None:
    groups = group_options(SHIPPED_CONF).items()
    listing = "\n".join(f"  {group}={'|'.join(options)}" for group, options in groups)
    parser.epilog = f"config groups:\n{listing}\n\n{_EXAMPLES}"
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="config overrides")
    parser.add_argument("-m", "--multirun", action="store_true", help="run each mix of KEY=A,B")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config and stop")
    parser.add_argument(
        "--config-dir", type=path_argument, metavar="DIR", help="add your own config groups"
    )
    add_force(parser)


@outliving_the_console()
def run(args: Namespace) -> int:
    from steadytrain.config.overrides import expand_sweep
    from steadytrain.distributed.cpu_tuning import keep_freed_memory
    from steadytrain.distributed.process_group import joined
    from steadytrain.jobs import assign_folders, load_job
    from steadytrain.store.run_folder import config_yaml

    jobs = expand_sweep(args.overrides) if args.multirun else [args.overrides]
    recipes = [load_job(job, args.config_dir, in_sweep=args.multirun) for job in jobs]
    for recipe in recipes:
        recipe.config.run.force |= args.force
    if args.cfg:
        print("---\n".join(config_yaml(recipe.config) for recipe in recipes), end="")
        return 0
    keep_freed_memory()
    with joined(recipes[0].config.trainer) as ranks:
        assign_folders(recipes, jobs, args.multirun, ranks)
        status, sweep = 0, recipes[0].config.run.dir.parent
        for number, job in enumerate(jobs):
            recipe = recipes.pop(0)  # so that a finished job's data is freed
            if args.multirun:
                log.info("Job %d of %d: %s", number + 1, len(jobs), shlex.join(job))
            outcome = _train(recipe, job, ranks)
            if outcome is None:
                break
            status = max(status, outcome)
        if args.multirun and ranks.is_main:
            log.info("To compare the jobs: %s", _command("report", str(_short(sweep))))
    return status


def _train(recipe: "Recipe[Any]", job: list[str], ranks: "Ranks") -> int | None:
    """The exit status, or None if a signal stopped the run."""
    from steadytrain.store.run_folder import RunFolder
    from steadytrain.training.launch import launch

    folder, shown = RunFolder(recipe.config.run.dir), _short(recipe.config.run.dir)

    def resume(*overrides: str) -> str:
        if ranks.size > 1:
            return f"launch it again with {shlex.join([f'run.dir={shown}', *overrides])}"
        return _command("train", f"run.dir={shown}", *overrides)

    try:
        summary = launch(recipe, folder, ranks, job, owns_process=True)
    except TrainingError as error:
        if ranks.is_main and error.can_go_on:
            advice = "The last checkpoint holds only finite values. To go on from it"
            log.error("%s\n%s: %s", error, advice, resume(*error.cure))
        elif ranks.is_main:
            log.error("%s", error)
        return error.exit_status
    except InputError as error:
        if ranks.size > 1:  # the other ranks may not have met it
            raise
        log.error("%s", error)  # the other jobs of a sweep may be fine
        return error.exit_status
    except Exception as error:
        if isinstance(error, SteadytrainError) or not (
            ranks.is_main and folder.has_failed_with(error)
        ):
            raise
        advice = f"\nTo go on once that is fixed: {resume()}" * bool(folder.checkpoints.steps())
        message = f"{describe(error)}\nThe traceback is in {shown / folder.log.name}{advice}"
        if ranks.size > 1:
            raise MachineError(message) from error
        log.error("%s", message)
        return TrainingError.exit_status
    except KeyboardInterrupt:
        if folder.checkpoints.steps():
            log.info("To go on from the last checkpoint: %s", resume())
        raise
    if summary["status"] == "interrupted":
        log.info("To go on: %s", resume())
        return None
    if ranks.is_main:
        closing_words = _closing_words(summary, shown, recipe.next_command(str(shown)))
        print(printable(closing_words), flush=True)
    return 0


def _closing_words(summary: dict[str, Any], run_dir: Path, next_command: list[str]) -> str:
    counted = ["skipped_steps", "spikes", "rollbacks"]
    counted += ["zeroed_samples", "unreadable_samples", "clamped_values"]
    figures = summary["metrics"] | {name: summary[name] for name in counted if summary[name]}
    width = max(map(len, figures), default=0)
    lines = [f"Finished {summary['step']} steps in {summary['minutes']:.1f} minutes: {run_dir}"]
    lines += [f"  {name:<{width}}  {round(value, 4)}" for name, value in figures.items()]
    lines += [f"  healed at step {h['step']}: {shlex.join(h['cure'])}" for h in summary["healed"]]
    if summary["examples"]:
        lines += ["", *(f"  {line}" for line in summary["examples"])]
    if summary["preview"]:
        lines += ["", f"Samples: {run_dir / summary['preview']}"]
    if (run_dir / "report.html").is_file():
        lines += ["", f"Report: {run_dir / 'report.html'}"]
    return "\n".join([*lines, "", f"Next: {_command(*next_command)}"])


def _command(*arguments: str) -> str:
    """Ready to paste, also where the virtual environment is not active."""
    program = Path(sys.argv[0])
    is_off_path = program.name == "steadytrain" and not shutil.which("steadytrain")
    return shlex.join(
        [str(_short(program.absolute())) if is_off_path else "steadytrain", *arguments]
    )


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
