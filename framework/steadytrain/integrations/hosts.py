"""What the integrations share: replacing a host's methods, and refusing a setup."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import update_wrapper
from types import MethodType
from typing import Any, NoReturn

from steadytrain.errors import InputError

_UPDATE_IN_BACKWARD = {
    "Lomo": "LOMO",
    "AdaLomo": "AdaLOMO",
    "LayerWiseDummyOptimizer": "a layer-wise optimizer",
}
USE_DDP = "Train on one device or under DDP."


@contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of this object's method become `wrapper(method, *args, **kwargs)`."""
    attributes, method = vars(owner), getattr(owner, name)
    had_own = name in attributes

    def call(_: object, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs) if is_active else method(*args, **kwargs)

    # A method, since torch's schedulers take `optimizer.step` apart.
    bound = MethodType(update_wrapper(call, getattr(method, "__func__", method)), owner)
    attributes[name], is_active = bound, True
    try:
        yield
    finally:
        is_active = False
        if attributes.get(name) is bound:  # other code may have wrapped it since
            del attributes[name]
            if had_own:
                attributes[name] = method


def refuse(what: str, fix: str) -> NoReturn:
    raise InputError(f"The step guard does not support {what}. {fix}")


def refuse_classes(part: object, unsupported: Mapping[str, str], fix: str) -> None:
    """By the names of its classes, whose libraries may not be installed."""
    for kind in type(part).__mro__:
        if kind.__name__ in unsupported:
            refuse(unsupported[kind.__name__], fix)


def check_optimizer(optimizer: object) -> None:
    fix = "It updates weights during backward, before they can be checked. Use another optimizer."
    refuse_classes(getattr(optimizer, "optimizer", optimizer), _UPDATE_IN_BACKWARD, fix)
