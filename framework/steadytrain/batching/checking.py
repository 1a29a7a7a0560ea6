"""Inspect all of a recipe's data, and decide whether training would take it."""

from itertools import combinations

from steadytrain.batching.problems import Inspection, Problem, too_many_unreadable
from steadytrain.batching.splits import DataSource, ask_for, load_splits, split_names
from steadytrain.errors import InputError, warnings_hidden


def check_data(recipe: DataSource) -> dict[str, Inspection]:
    found: dict[str, Inspection] = {}
    for split in split_names(recipe.config.data):
        try:
            if inspection := ask_for(recipe.inspect, recipe.config.data, split):
                found[split] = inspection
        except InputError as error:
            _refuse(found.setdefault(split, Inspection()), error)
    for (name, earlier), (_, later) in combinations(found.items(), 2):
        for content, source in later.contents.items():
            if content in earlier.contents:
                message = f"the same sample is in {name}, at {earlier.contents[content]}."
                message += " Training leaves that one out." * (name == "train")
                later.problems.add(Problem(source, "overlap", message))
    if not any(inspection.problems.refusals for inspection in found.values()):
        try:
            with warnings_hidden():  # all of those are among the problems
                _try_splits(recipe, found)
        except InputError as error:
            _refuse(found.setdefault("train", Inspection()), error)
    return found


def _try_splits(recipe: DataSource, found: dict[str, Inspection]) -> None:
    """As training does. It stops at a split of which too much turns out unreadable."""
    limit = recipe.config.data.max_unreadable
    for name, split in load_splits(recipe, split_names(recipe.config.data)).items():
        inspection = found.get(name) or found.get("train")  # of which it is held out
        lost = {} if inspection is None else inspection.unreadable
        indices = set(split.indices.tolist()) if lost else set()
        problems = [problem for index, problem in lost.items() if index in indices]
        if inspection and (error := too_many_unreadable(problems, len(split.indices), limit, name)):
            _refuse(inspection, error)


def _refuse(inspection: Inspection, error: InputError) -> None:
    inspection.problems.add(Problem("", "refused", str(error), refuses=True))
