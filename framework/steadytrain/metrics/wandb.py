"""Mirror a run's metrics to Weights & Biases."""

import uuid
from typing import Any, Self

from steadytrain.errors import InputError, import_extra
from steadytrain.metrics.files import finite
from steadytrain.schema import Config
from steadytrain.store.run_folder import RunFolder
from steadytrain.training.hooks import Hook


class WandbMirror(Hook):
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._wandb = import_extra("wandb", "wandb", "wandb.project")
        self._config, self._folder = config, folder

    def __enter__(self) -> Self:
        settings, home = self._config.wandb, self._folder.path
        id_file = home / "wandb" / "id"  # so that a resumed run goes on as the same one
        if not id_file.is_file():
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(uuid.uuid4().hex[:16])
        try:
            self._run = self._wandb.init(
                **settings.model_dump(exclude_none=True) | {"name": settings.name or home.name},
                id=id_file.read_text(),
                resume="allow",
                dir=home,
                config=self._config.to_values(),
                settings=self._wandb.Settings(console="off", quiet=True),
            )
        except self._wandb.Error as error:
            advice = "Mend the wandb.* keys"
            if settings.mode != "offline":
                advice += ", run 'wandb login', or set wandb.mode=offline"
            reason = str(error).rstrip(".")
            raise InputError(f"Weights & Biases did not start: {reason}. {advice}.") from None
        # Its own step may only rise, and ours falls at a rollback or after a crash.
        self._run.define_metric("*", step_metric="step")
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        summary = self._folder.stored_summary() or {}
        self._run.summary.update(summary.get("metrics", {}) | {"status": summary.get("status")})
        self._run.finish(exit_code=int(error_type is not None))

    def on_metrics(self, trainer: Any, metrics: dict[str, float]) -> None:
        values = {"step": trainer.step, **finite(metrics)}
        preview = trainer.evaluate.preview
        kinds = {".png": self._wandb.Image, ".wav": self._wandb.Audio}
        if preview and preview.suffix in kinds and "valid/loss" in metrics:
            values["preview"] = kinds[preview.suffix](str(preview))
        self._run.log(values)
