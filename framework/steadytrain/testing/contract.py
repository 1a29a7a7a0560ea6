"""Run every check, and gather what they found."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from steadytrain.errors import warnings_hidden
from steadytrain.launch.composer import RecipeGiven, python_job
from steadytrain.testing import batches, flags, learning
from steadytrain.testing.subject import Breach, Subject


def check_recipe(
    *overrides: str,
    recipe: RecipeGiven = None,
    config_dir: Path | str | None = None,
    overfit_steps: int = 300,
    overfit_to: float = 0.2,
) -> None:
    """Raise an AssertionError that lists each failure with its fix. Arguments are as for `train`.

    It runs on the CPU, so give overrides that make a large model small. On a few samples, the loss
    must fall to the share `overfit_to` of its start within `overfit_steps`.
    """
    __tracebackhide__ = True  # pytest shows the message, and not this function
    values = python_job(
        ["trainer.max_steps=4", *overrides], config_dir, recipe
    ).recipe.config.to_values()
    # The checks cause bad steps on purpose, whose warnings would read as failures.
    with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng([]), warnings_hidden():
        subject = Subject(values, Path(scratch))
        name = subject.recipe.config.recipe.name
        breaches = _breaches(subject, {"has a loss for each sample": batches.check_rows})
        breaches = breaches or _breaches(
            subject,
            {
                "replays a step": batches.check_replay,
                "cuts a batch down by id": batches.check_cutting,
                "obeys the flags": flags.check_flags,
                "survives a poisoned batch": learning.check_poison,
                "overfits a batch": partial(
                    learning.check_overfitting, steps=overfit_steps, share=overfit_to
                ),
                "resumes": learning.check_resuming,
                "repeats a finished run's command": learning.check_repeating,
            },
        )
    if breaches:
        raise AssertionError("\n".join([f"The recipe {name} fails these checks:", *breaches]))


def _breaches(subject: Subject, checks: dict[str, Callable[[Subject], None]]) -> list[str]:
    found = []
    for title, check in checks.items():
        try:
            check(subject)
        except Breach as breach:
            found.append(f"- {title}: {breach}")
        except Exception as error:  # the traceback into the recipe's code says the most
            earlier = "".join(f"\n{line}" for line in found)
            error.add_note(f"This came while checking that the recipe {title}.{earlier}")
            raise
    return found
