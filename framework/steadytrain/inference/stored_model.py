"""The files of a trained model, before any of its recipe's code is imported."""

import json
import os
import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadytrain.config import secrets
from steadytrain.config.changes import changes, refuse_changes
from steadytrain.config.compose import amend, compose
from steadytrain.config.groups import SHIPPED_CONF, group_options
from steadytrain.config.trust import refuse_bundled_code
from steadytrain.errors import InputError
from steadytrain.inference.onnx import OnnxModel
from steadytrain.pretrained import ModelFiles
from steadytrain.recipe import Recipe, load_recipe, recipe_class
from steadytrain.schema import Config
from steadytrain.store.run_folder import RunFolder, opened_folder, weights_file
from steadytrain.store.weights import WEIGHTS_FILE, Weights

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class StoredModel:
    def __init__(self, run: Path) -> None:
        """`run` is a run, a checkpoint or an export, or a Hugging Face name or folder."""
        self._given, self.is_pretrained = run, is_pretrained(run)
        self.graph: OnnxModel | None = None
        if self.is_pretrained:
            self.folder = run.absolute()
            self.path = self.folder / WEIGHTS_FILE
            self.weights = Weights({}, pretrained_config(run), {})
            return
        self.path = path = weights_file(run).absolute()
        self.folder = opened_folder(run)
        self.graph = graph = OnnxModel(path) if path.suffix == ".onnx" else None
        self.weights = (
            Weights.described_by(graph.metadata, path, {}) if graph else Weights.load(path)
        )
        self.weights.config["data"].pop("allow_commands", None)  # the weights may be a stranger's

    @property
    def origin(self) -> str:
        """An id that stays while a run is trained further. A checkpoint or an export has none."""
        is_run = self.folder in (self.path.parent.resolve(), self._given.resolve())
        launches = RunFolder(self.folder).stored_launches() if is_run else []
        return (launches and launches[-1].get("run_id")) or uuid.uuid4().hex

    @property
    def is_onnx(self) -> bool:
        return bool(self.graph or self.weights.graphs)

    def input_paths(self, config: Config) -> list[Path]:
        """What no command on this model may replace."""
        run = RunFolder(self.folder)
        return [
            self.path,
            *config.input_paths(),
            *(run.contents() if run.launches.exists() else []),
        ]

    def config_values(self, overrides: Sequence[str]) -> dict[str, Any]:
        """The stored config with the overrides set. Refuses one that names untrusted code."""
        stored, device = self.weights.config, "cpu" if self.is_onnx else "auto"
        values = amend(stored, [f"trainer.device={device}", *overrides], opened=self.folder)
        refuse_bundled_code(stored | {"hooks": {}}, values, self.folder)  # no hook runs
        return values

    def recipe(self, overrides: Sequence[str]) -> Recipe[Any]:
        recipe = load_recipe(values := self.config_values(overrides), self.weights.assets)
        if "${oc.env:" in str(values):
            recipe = load_recipe(_with_own_secrets(values, recipe.config), self.weights.assets)
        recipe.loaded_from, config = self.path.parent, recipe.config
        advice = "These keys are stored with the weights, so leave them out."
        for key, more in config.advice_at_inference.items():
            advice += f" {more}" if changes(self.weights.config, config, [key]) else ""
        fixed = () if self.is_pretrained else config.fixed_by_weights
        refuse_changes(self.weights.config, config, fixed, advice, config.free_at_inference)
        config.resolve_auto()
        return recipe


def _with_own_secrets(values: dict[str, Any], config: Config) -> dict[str, Any]:
    """Only a user's own keys read the environment. Ours could send it away in a hub name."""
    own = tuple(f"{key}." for key, is_ours in secrets.free_text_keys(config) if not is_ours)
    texts = {
        k: v for k, v in secrets.leaves(values) if f"{k}.".startswith(own) and isinstance(v, str)
    }
    hidden = {key: text for key, text in texts.items() if secrets.revealed(text) != text}
    values = secrets.map_leaves(lambda k, v: secrets.revealed(v) if k in hidden else v, values)
    run = values.get("run") or {}
    return values | {"run": run | {secrets.KEY: run.get(secrets.KEY, {}) | hidden}}


def is_pretrained(run: Path) -> bool:
    """runs/typo is not sent to the hub, because runs/ is a folder."""
    if not os.path.lexists(run):
        return bool(_HUB_NAME.fullmatch(run.as_posix())) and not os.path.lexists(run.parent)
    try:
        settings = json.loads((run / "config.json").read_bytes())
    except (OSError, ValueError):
        return False
    # Our own exports have a config.json too, and so may a run that was exported into.
    is_ours = "format_version" in settings or RunFolder(run).launches.exists()
    return "model_type" in settings and not is_ours


def pretrained_config(run: Path) -> dict[str, Any]:
    """The config of a run that would start from this checkpoint."""
    files = ModelFiles("RUN", run.as_posix())
    unknown = f"There is no folder {run}, so it was taken for a hub name"
    try:
        settings = files.json("config.json")
    except InputError as error:
        raise error if run.exists() else InputError(f"{unknown}. {error}") from None
    if not settings:
        raise InputError(f"{unknown}, but no such model was found. Fix the name.")
    for name in group_options(SHIPPED_CONF)["recipe"]:
        pick = f"recipe={name}"
        if overrides := recipe_class(compose([pick])).overrides_for_pretrained(files):
            values = load_recipe(compose([pick, *overrides])).config.to_values()
            return {key: value for key, value in values.items() if key != "run"}
    kind = settings.get("model_type")
    raise InputError(
        f"No recipe takes {run}, a model of type {kind}. See docs/guides/inference.md."
    )
