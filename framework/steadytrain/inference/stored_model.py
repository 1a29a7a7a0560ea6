"""The files of a trained model, before any of its recipe's code is imported."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadytrain.config.stored import amend
from steadytrain.config.trust import refuse_bundled_code
from steadytrain.storage import Weights
from steadytrain.store.onnx_model import OnnxModel
from steadytrain.store.run_folder import opened_folder, weights_file


class StoredModel:
    def __init__(self, run: Path) -> None:
        """`run` is a run, a checkpoint or an export."""
        self.path = path = weights_file(run).absolute()
        self.folder = opened_folder(run)
        self.graph = graph = OnnxModel(path) if path.suffix == ".onnx" else None
        self.weights = (
            Weights.described_by(graph.metadata, path, {}) if graph else Weights.load(path)
        )
        self.weights.config["data"].pop("allow_commands", None)  # the weights may be a stranger's

    def config_values(self, overrides: Sequence[str]) -> dict[str, Any]:
        """The stored config with the overrides set. Refuses one that names untrusted code."""
        stored, device = self.weights.config, "cpu" if self.graph else "auto"
        values = amend(stored, [f"trainer.device={device}", *overrides], opened=self.folder)
        refuse_bundled_code(stored | {"hooks": {}}, values, self.folder)  # no hook runs
        return values
