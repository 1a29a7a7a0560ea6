"""Users' code that runs beside the loop."""

import inspect
import logging
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from pydantic import ConfigDict, create_model
from torch import nn

from steadytrain._util.files import split_state
from steadytrain.config.section import Section, import_class
from steadytrain.config.validation import validate
from steadytrain.errors import InputError
from steadytrain.guard.verdict import StepResult

log = logging.getLogger(__name__)


class Trainer(Protocol):
    """What a hook may use of the run."""

    model: nn.Module
    config: Any

    @property
    def step(self) -> int: ...

    @property
    def run_dir(self) -> Path: ...

    @property
    def rank(self) -> int: ...

    def stop(self, reason: str = "") -> None:
        """Finish the run after this step, as at its limit. With several ranks, after the next."""


class Hook:
    """Subclass it, and name the class under `hooks.NAME._target_`, beside its arguments.

    Hooks run on every rank; the state and metrics of rank 0's are stored.
    """

    def on_start(self, trainer: Trainer) -> None:
        """Before the first step, also of a resumed run, whose state is loaded by then.

        The model is still whole here. Under FSDP its parameters are sharded afterwards.
        """

    def on_step(self, trainer: Trainer, result: StepResult) -> None:
        """After each step, also a skipped one."""

    def on_metrics(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """Before metrics are written. Add your own to `metrics`."""

    def on_end(self, trainer: Trainer) -> None:
        """After the last step and the final evaluation."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and JSON values, nested at will. They are stored in each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""


class Hooks(dict[str, Hook]):
    """A run's hooks, by name."""

    def __init__(self, configs: Mapping[str, Mapping[str, Any] | None]) -> None:
        enabled = {name: config for name, config in configs.items() if config is not None}
        super().__init__({name: _build(f"hooks.{name}", dict(c)) for name, c in enabled.items()})

    def state_dict(self) -> dict[str, Any]:
        return {name: hook.state_dict() for name, hook in self.items()}

    def drop_unstorable(self) -> None:
        """For a last save, which a broken hook must not prevent."""
        for name, hook in list(self.items()):
            try:
                split_state(hook.state_dict())
            except Exception as error:
                log.warning("hooks.%s will start afresh, as its state is lost: %r", name, error)
                del self[name]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, hook in self.items():
            if name in state:  # one that was added since starts fresh
                hook.load_state_dict(state[name])


class _Arguments(Section):
    model_config = ConfigDict(
        use_attribute_docstrings=False, allow_inf_nan=True, arbitrary_types_allowed=True
    )


def _build(key: str, arguments: dict[str, Any]) -> Hook:
    target = arguments.pop("_target_", None)
    if not isinstance(target, str):
        raise InputError(f"{key} names no class. Add {key}._target_=my_module.MyHook")
    hook_type = import_class(target, Hook)
    parameters = inspect.signature(hook_type).parameters.values()
    try:
        hints = typing.get_type_hints(hook_type.__init__)
    except NameError:  # a type that is imported only for type checkers
        hints = {}
    fields: dict[str, Any] = {
        p.name: (hints.get(p.name, Any), ... if p.default is p.empty else p.default)
        for p in parameters
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        fields = dict.fromkeys(arguments, (Any, ...)) | fields
    checked = validate(create_model("Arguments", __base__=_Arguments, **fields), arguments, key)
    return hook_type(**{name: getattr(checked, name) for name in arguments})
