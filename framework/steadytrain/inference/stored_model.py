"""The files of a trained model, before any of its recipe's code is imported."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadytrain.config import secrets
from steadytrain.config.changes import changes, refuse_changes
from steadytrain.config.stored import amend
from steadytrain.config.trust import refuse_bundled_code
from steadytrain.inference.hub_models import is_pretrained, pretrained_config
from steadytrain.inference.onnx import OnnxModel
from steadytrain.recipe import Recipe, load_recipe
from steadytrain.schema import Config
from steadytrain.store.run_folder import RunFolder, opened_folder, weights_file
from steadytrain.store.weights import WEIGHTS_FILE, Weights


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

    def config_values(self, overrides: Sequence[str]) -> dict[str, Any]:
        """The stored config with the overrides set. Refuses one that names untrusted code."""
        stored, device = self.weights.config, "cpu" if self.graph else "auto"
        values = amend(stored, [f"trainer.device={device}", *overrides], opened=self.folder)
        refuse_bundled_code(stored | {"hooks": {}}, values, self.folder)  # no hook runs
        return values

    def recipe(self, overrides: Sequence[str]) -> Recipe[Any]:
        recipe = load_recipe(values := self.config_values(overrides), self.weights.assets)
        if "${oc.env:" in str(values):
            recipe = load_recipe(_with_own_secrets(values, recipe.config), self.weights.assets)
        recipe.home, config = self.path.parent, recipe.config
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


def input_paths(file: Path, folder: Path, config: Config) -> list[Path]:
    """What no command on the model in this file and folder may replace."""
    run = RunFolder(folder)
    return [file, *config.input_paths(), *(run.contents() if run.launches.exists() else [])]
