"""Diagnose bad steps, store each kind once, and apply proven cures."""

import logging
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from steadytrain._util.files import read_json, write_json
from steadytrain.distributed.wrapped_model import WrappedModel
from steadytrain.doctor.budget import Budget, DoctorConfig
from steadytrain.doctor.diagnosis import Diagnosis
from steadytrain.doctor.replay.case import Case
from steadytrain.doctor.replay.replayer import NeedsOtherRanks, Replayer
from steadytrain.doctor.report import Report
from steadytrain.guard.blow_ups import BlowUp
from steadytrain.guard.gradients import TrainedParameters
from steadytrain.guard.step import Step
from steadytrain.stability.buffers import BufferSnapshot
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import Precision

log = logging.getLogger(__name__)

_FILES_LISTED = 1000
_MOST_NOTICES = 10
REPORT_FILE = "report.json"
BATCH_STEM = "batch"
"""An incident of a plain loop holds its batch under this name, and no weights."""
FIRST_BATCH = "first batch"
"""The signature of a silent fault. Its incident holds only the report."""
_STEPS_LISTED = 1000


class Incident(NamedTuple):
    path: Path | None
    values: dict[str, Any]
    """Those of its report.json."""


class IncidentFolder:
    """Without a path, the reports are kept in memory."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._in_memory: dict[str, Incident] = {}

    def paths(self) -> list[Path]:
        """Oldest first."""
        reports = self._path.glob(f"step-*/{REPORT_FILE}") if self._path else ()
        return sorted(report.parent for report in reports)

    def count(self) -> int:
        return len(self.paths()) + len(self._in_memory)

    def find(self, signature: str) -> Incident | None:
        stored = (Incident(path, read_json(path / REPORT_FILE)) for path in self.paths())
        matches = (incident for incident in stored if incident.values["signature"] == signature)
        return next(matches, self._in_memory.get(signature))

    def size_in_bytes(self) -> int:
        return sum(file.stat().st_size for path in self.paths() for file in path.iterdir())

    def create(self, step: int, signature: str) -> Incident:
        """A resumed run may meet another fault at a step that already has an incident."""
        if self._path is None:
            return Incident(None, {"signature": signature})
        path, number = self._path / f"step-{step:08d}", 1
        while (path / REPORT_FILE).exists():
            number += 1
            path = self._path / f"step-{step:08d}-{number}"
        shutil.rmtree(path, ignore_errors=True)  # what a crash left
        path.mkdir(parents=True)
        return Incident(path, {"signature": signature})

    def note_step(self, incident: Incident, step: int) -> None:
        """Write the report, with one more step at which its fault was met."""
        values, steps = incident.values, incident.values.get("steps", [])
        if step not in steps:  # a resumed run takes some steps again
            values.update(count=values.get("count", 0) + 1, steps=[*steps, step][:_STEPS_LISTED])
        if incident.path:
            write_json(values, incident.path / REPORT_FILE)
        else:
            self._in_memory[values["signature"]] = incident


class IncidentHandler:
    """Every rank calls it. The first rank that fails alone diagnoses, and the main rank logs."""

    def __init__(
        self,
        model: WrappedModel,
        precision: Precision,
        stability: Stability,
        config: DoctorConfig,
        folder: Path | None,
    ) -> None:
        self._model, self._ranks, self._precision = model, model.ranks, precision
        self._stability, self._config = stability, config
        self._folder = IncidentFolder(folder)
        self._attempts: Counter[str] = Counter()  # in this process, by signature
        self._to_log: list[str] = []
        self._notices: set[str] = set()
        self._blow_up: BlowUp | None = None
        self.healed: list[dict[str, Any]] = []
        """The step and the cure of each healing."""

    def check_first_batch(self, step: Step, parameters: TrainedParameters) -> Report | None:
        """For a finite step. None unless it has a silent fault."""
        is_on = self._config.check_first_batch and (self._config.enabled or self._stability.heal)
        if not (is_on and self._model.can_replay):
            return None
        report, after = None, BufferSnapshot(self._model.module)
        step.buffers.restore()
        try:
            with (
                self._model.gathered() as model,
                self._never_fatal("The first batch is not checked"),
            ):
                if self._ranks.is_main:
                    report = self._silent_faults(step, model, parameters)
        finally:
            after.restore()
        return self._shared(report, 0)

    def is_caused_by_nan(self, error: Exception, step: Step) -> bool:
        """Some operations, such as sampling from probabilities, raise on a value that is NaN."""
        step.buffers.restore()
        with self._model.gathered() as model:
            case = step.loss.case(step, model, self._precision)
            return Replayer(case, Budget(2)).is_caused_by_nan(error)

    def diagnose(
        self, step: Step, is_finite_again: Callable[[], bool], blow_up: BlowUp | None = None
    ) -> Report | None:
        """For a step that is not finite. None if the doctor is off, or could not replay it.

        `is_finite_again` takes the step once more, on all ranks, as the loop took it.
        """
        if not (self._config.enabled or self._stability.heal):
            return None
        step.buffers.restore()
        report, self._blow_up = None, blow_up
        with self._model.gathered() as model:
            finite = self._ranks.gather(self._replay_is_finite(step, model))
        only_compiled = all(finite) and self._fails_only_compiled(step, is_finite_again)
        source = finite.index(False) if False in finite else 0
        with self._model.gathered() as model, self._never_fatal():
            if self._ranks.rank == source:
                report = self._report(step, model, only_compiled)
        return self._shared(report, source)

    def heal(self, step: int, cure: list[str]) -> None:
        self._model.apply_cure(cure)
        self.healed.append({"step": step, "cure": cure})
        if self._ranks.is_main:
            log.warning("Step %d: healed with %s, and taken again", step, " ".join(cure))
        self._model.flags.log_reach()

    def restore_cures(self, healed: list[dict[str, Any]]) -> None:
        self.healed = healed
        for healing in healed:
            self._model.apply_cure(healing["cure"])
            log.info("Keeping the cure of step %d: %s", healing["step"], " ".join(healing["cure"]))

    def _shared(self, report: Report | None, source: int) -> Report | None:
        values, lines = self._ranks.share([report and report.to_dict(), self._to_log], source)
        self._to_log = []
        for line in lines if self._ranks.is_main else ():
            log.warning("%s", line)
        return Report.from_dict(values) if values else None

    def _case(self, step: Step, model: nn.Module) -> Case:
        case = step.loss.case(step, model, self._precision)
        case.deadline = time.monotonic() + self._model.diagnosis_seconds
        return case

    def _silent_faults(
        self, step: Step, model: nn.Module, parameters: TrainedParameters
    ) -> Report | None:
        case = self._case(step, model)
        # In fp32 an update does not round away, and its copy would take much memory.
        case.trained, case.optimizers = parameters.names(), parameters.narrow_optimizers()
        report = Diagnosis(case, self._config.max_replays).report_silent_faults()
        if report.ran_out_of == "memory" and not report.cause and case.rows[1:]:
            smaller = replace(case, micro_batches=[next(case.parts([0])).batch])
            report = Diagnosis(smaller, self._config.max_replays).report_silent_faults()
        if report.cause is None:
            if report.ran_out_of:
                self._notify(f"The check of the first batch ran out of {report.ran_out_of}.")
            return None
        incident = self._folder.find(FIRST_BATCH) or self._folder.create(step.number, FIRST_BATCH)
        incident.values.update(report.to_dict(), step=step.number)
        self._folder.note_step(incident, step.number)
        self._to_log.append(f"Step {step.number} is finite, but has a silent fault:\n{report}")
        return report

    def _replay_is_finite(self, step: Step, model: nn.Module) -> bool | None:
        """Of this rank's micro-batches. None if it cannot run, or nothing depends on it."""
        if self._model.can_replay and (self._ranks.size > 1 or self._model.runs_compiled()):
            with self._never_fatal():
                return Replayer(step.loss.case(step, model, self._precision), Budget(1))().is_finite
        return None

    def _fails_only_compiled(self, step: Step, is_finite_again: Callable[[], bool]) -> bool:
        """Replays are eager, so only the loop itself can show it."""
        if not self._model.runs_compiled():
            return False
        with torch.compiler.set_stance("force_eager"):
            is_finite_eagerly = is_finite_again()
        is_repeated = is_finite_eagerly and not is_finite_again()
        step.buffers.restore()
        return is_repeated

    def _report(self, step: Step, model: nn.Module, only_compiled: bool) -> Report | None:
        if not self._model.can_replay:
            raise NeedsOtherRanks("the model is sharded")
        case = self._case(step, model)
        case.fails_only_compiled = only_compiled
        diagnosis = Diagnosis(case, self._config.max_replays)
        signature = diagnosis.signature()
        if known := self._folder.find(signature):
            if self._is_due_again(known.values):
                return self._diagnose_into(known, diagnosis, step, model)
            return self._repeat(known, diagnosis, step.number)
        if self._folder.count() >= self._config.max_incidents:
            self._notify(
                "doctor.max_incidents is reached, so new kinds of bad step are not stored."
            )
            return diagnosis.report_failure() if self._stability.heal else None
        self._attempts[signature] += 1
        incident = self._folder.create(step.number, signature)
        return self._diagnose_into(incident, diagnosis, step, model)

    def _is_due_again(self, stored: dict[str, Any]) -> bool:
        """A diagnosis that was cut short is repeated, ever more seldom, since it may be again."""
        if not (stored.get("ran_out_of") or stored["cause"] == "unknown"):
            return False
        self._attempts[stored["signature"]] += 1
        return self._attempts[stored["signature"]].bit_count() == 1

    def _diagnose_into(
        self, incident: Incident, diagnosis: Diagnosis, step: Step, model: nn.Module
    ) -> Report:
        if incident.path:
            self._store_step(incident.path, step, model)
        report = Report("unknown", explanation="the diagnosis did not finish.")
        try:
            report = diagnosis.report_failure()
            if (blow_up := self._blow_up) and not report.is_of_the_batch:
                report.advice = f"This is a symptom: {blow_up.reason}. {blow_up.advice}"
        finally:
            incident.values.update(report.to_dict(), step=step.number)
            self._folder.note_step(incident, step.number)
        place = f", in {incident.path}" if incident.path else ""
        self._to_log.append(f"Step {step.number} went bad. The doctor's report{place}:\n{report}")
        return report

    def _repeat(self, incident: Incident, diagnosis: Diagnosis, step: int) -> Report:
        """Count a known fault. Look again to name this step's samples, or to prove its cure."""
        stored = incident.values
        report = Report.from_dict(stored)
        is_of_samples = report.cause == "bad_input" or report.samples
        needs_proof = report.cure and (self._stability.heal or not diagnosis.confirms(report.cure))
        if is_of_samples or needs_proof:
            report, later = diagnosis.report_failure(), stored.setdefault("later_files", [])
            new = [file for file in report.files if file not in (*stored["files"], *later)]
            later += new[: max(_FILES_LISTED - len(later), 0)]
        else:
            report = replace(report, replays=diagnosis.replays)
        self._folder.note_step(incident, step)
        return report

    def _store_step(self, path: Path, step: Step, model: nn.Module) -> None:
        size = self._folder.size_in_bytes() + step.loss.size_in_bytes(step, model)
        replaced = sum(file.stat().st_size for file in path.iterdir())
        if size - replaced <= self._config.max_disk_mb * 1e6:
            step.loss.save(step, model, path)
        else:
            self._notify("doctor.max_disk_mb is reached, so incidents keep only their report.")

    @contextmanager
    def _never_fatal(self, lost: str = "Bad steps are skipped but not diagnosed") -> Iterator[None]:
        try:
            yield
        except NeedsOtherRanks as error:
            self._notify(f"{lost}, because {error}.")
        except Exception as error:
            self._notify(f"The doctor failed, and training continues without it: {error!r}")

    def _notify(self, message: str) -> None:
        """Once."""
        if message not in self._notices and len(self._notices) < _MOST_NOTICES:
            self._notices.add(message)
            self._to_log.append(message)
