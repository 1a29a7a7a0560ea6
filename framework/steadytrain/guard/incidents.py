"""The doctor's part in a run: record and diagnose bad steps, heal them, and watch the headroom."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from steadytrain.batching.dataset import Batch
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.doctor.budget import Budget
from steadytrain.doctor.cures import stabilize
from steadytrain.doctor.diagnosis import Diagnosis
from steadytrain.doctor.headroom import HeadroomWatch
from steadytrain.doctor.replay import Replayer
from steadytrain.doctor.report import Report
from steadytrain.guard.incident_folder import Incidents
from steadytrain.recipe import Recipe
from steadytrain.stability.precision import inference
from steadytrain.training.bad_step import BadStep
from steadytrain.training.recipe_guards import guarded_losses

log = logging.getLogger(__name__)

_FILES_LISTED = 1000


class Clinic:
    """Every rank calls it. Only the main rank diagnoses and writes."""

    def __init__(self, recipe: Recipe[Any], placement: ParallelModel, run_dir: Path) -> None:
        self._recipe, self._placement, self._ranks = recipe, placement, placement.ranks
        self._model, self._config = placement.plain, recipe.config.doctor
        self._incidents = Incidents(run_dir)
        self._watch = HeadroomWatch(self._model)
        self._said: set[str] = set()
        self._attempts: Counter[str] = Counter()  # in this process, by signature
        self.healed: list[dict[str, Any]] = []
        """The step and the cure of each healing."""

    def attend(self, step: int, micro_batches: list[Batch], loss_scale: float) -> list[str]:
        """After a bad step. The proven cure, if there is one."""
        config = self._recipe.config
        if not (self._config.enabled or config.stability.heal):
            return []
        mine = BadStep.of(config.seed, step, micro_batches, loss_scale, self._ranks.rank)
        with self._placement.gathered():
            bad_step = self._failing_part(mine)
            cure = self._ranks.is_main and self._never_fatal(lambda: self._cure_for(bad_step))
        return self._ranks.share(cure or [])

    def heal(self, step: int, cure: list[str]) -> None:
        self._apply(cure)
        self.healed.append({"step": step, "cure": cure})
        log.warning("Step %d: healed with %s, and taken again", step, " ".join(cure))
        self._placement.guards.log_reach()

    def watch(self, step: int, batch: Batch, is_last: bool) -> dict[str, float]:
        """Called at each step that is logged; measures at about every `watch_every` steps."""
        trainer, every = self._recipe.config.trainer, self._config.watch_every
        if every is None or not (is_last or step % every < trainer.log_every):
            return {}

        def forward() -> None:
            with inference(self._placement.device, trainer.precision):
                guarded_losses(self._recipe, self._model, batch)

        with self._placement.gathered():
            return self._never_fatal(lambda: self._watch.measure(forward, step)) or {}

    def state_dict(self) -> dict[str, Any]:
        return {"healed": self.healed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.healed = state["healed"]
        for healing in self.healed:
            self._apply(healing["cure"])
            log.info("Keeping the cure of step %d: %s", healing["step"], " ".join(healing["cure"]))

    def _apply(self, cure: list[str]) -> None:
        for model in (self._placement.model, self._model):
            stabilize(model, cure, self._recipe.config.stability)
        self._placement.flags_changed()

    def _failing_part(self, mine: BadStep) -> BadStep:
        """That of the first rank that fails alone. Replaying all ranks' would take too long."""
        if self._ranks.size == 1:
            return mine
        replay = Replayer(mine.case(self._recipe, self._model), Budget(1))
        fails = self._ranks.gather(bool(self._never_fatal(lambda: not replay().is_finite)))
        source = fails.index(True) if any(fails) else 0
        state = self._ranks.share(mine.state_dict(), source)
        return BadStep.from_state(state, self._placement.device)

    def _cure_for(self, bad_step: BadStep) -> list[str]:
        heals = self._recipe.config.stability.heal
        case = bad_step.case(self._recipe, self._model)
        if self._ranks.size > 1:  # the others are waiting
            case.deadline = time.monotonic() + 60 * self._recipe.config.trainer.timeout_minutes / 2
        diagnosis = Diagnosis(case, self._config.max_replays, known_to_fail=True)
        signature = diagnosis.signature()
        if known := self._incidents.find(signature):
            if self._is_due_again(known[1]):
                return self._diagnose_into(*known, diagnosis, bad_step)
            return self._repeat(*known, diagnosis, bad_step.step)
        if len(self._incidents.folders()) >= self._config.max_incidents:
            self._say_once(
                "doctor.max_incidents is reached, so new kinds of bad step are not stored."
            )
            return diagnosis.report().cure if heals else []

        self._attempts[signature] += 1
        folder = self._incidents.create(bad_step.step)
        return self._diagnose_into(folder, {"signature": signature}, diagnosis, bad_step)

    def _is_due_again(self, stored: dict[str, Any]) -> bool:
        """A diagnosis that was cut short is repeated, ever more seldom, since it may be again."""
        if not (stored.get("ran_out_of") or stored["cause"] == "unknown"):
            return False
        self._attempts[stored["signature"]] += 1
        return self._attempts[stored["signature"]].bit_count() == 1

    def _diagnose_into(
        self, folder: Path, stored: dict[str, Any], diagnosis: Diagnosis, bad_step: BadStep
    ) -> list[str]:
        self._store_step(folder, bad_step)
        report = Report("unknown", explanation="the diagnosis did not finish.")
        try:
            report = diagnosis.report()
        finally:
            values = stored | report.to_dict() | {"step": bad_step.step}
            self._incidents.count(folder, values, bad_step.step)
        log.warning(
            "Step %d went bad. The doctor's report, in %s:\n%s", bad_step.step, folder, report
        )
        return report.cure

    def _repeat(
        self, folder: Path, stored: dict[str, Any], diagnosis: Diagnosis, step: int
    ) -> list[str]:
        """Count a known fault. Look again to name more bad files, or before offering a cure."""
        cure, heals = stored["cure"], self._recipe.config.stability.heal
        if stored["cause"] == "bad_input" or (cure and (heals or not diagnosis.confirms(cure))):
            report = diagnosis.report()
            cure, later = report.cure, stored.setdefault("later_files", [])
            new = [file for file in report.files if file not in (*stored["files"], *later)]
            later += new[: max(_FILES_LISTED - len(later), 0)]
        self._incidents.count(folder, stored, step)
        return cure

    def _store_step(self, folder: Path, bad_step: BadStep) -> None:
        size = self._incidents.size_in_bytes() + bad_step.size_in_bytes(self._model)
        replaced = sum(file.stat().st_size for file in folder.iterdir())
        if size - replaced <= self._config.max_disk_mb * 1e6:
            bad_step.save(folder, self._recipe, self._model)
        else:
            self._say_once("doctor.max_disk_mb is reached, so incidents keep only their report.")

    def _never_fatal(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:
            self._say_once(f"The doctor failed, and the run goes on without it: {error!r}")
            return None

    def _say_once(self, message: str) -> None:
        if message not in self._said and len(self._said) < 10:
            self._said.add(message)
            log.warning("%s", message)
