"""Mirror a run's metrics to Weights & Biases."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from steadytrain._util.files import read_json
from steadytrain.errors import InputError, import_extra
from steadytrain.report.metrics import finite, media_type
from steadytrain.schema import WandbConfig


class WandbMirror:
    def __init__(self, settings: WandbConfig, config: dict[str, Any], summary: Path) -> None:
        """`summary` is where the run's summary.json will be."""
        self._wandb = import_extra("wandb", "wandb", "wandb.project")
        self._settings, self._config, self._summary = settings, config, summary

    def __enter__(self) -> Self:
        settings, home = self._settings, self._summary.parent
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
                config=self._config,
                settings=self._wandb.Settings(console="off", quiet=True),
            )
        except self._wandb.Error as error:
            advice = "Fix the wandb.* keys"
            if settings.mode != "offline":
                advice += ", run 'wandb login', or set wandb.mode=offline"
            reason = str(error).rstrip(".")
            raise InputError(f"Weights & Biases did not start: {reason}. {advice}.") from None
        # Its own step may only rise, and ours falls at a rollback or after a crash.
        self._run.define_metric("*", step_metric="step")
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        summary = read_json(self._summary) if self._summary.is_file() else {}
        self._run.summary.update(summary.get("metrics", {}) | {"status": summary.get("status")})
        self._run.finish(exit_code=int(error_type is not None))

    def write(self, step: int, metrics: Mapping[str, float], preview: Path | None) -> None:
        values: dict[str, Any] = {"step": step, **finite(metrics)}
        if (kind := media_type(preview)[0]) in ("image", "audio", "video"):
            values["preview"] = getattr(self._wandb, kind.title())(str(preview))
        self._run.log(values)
