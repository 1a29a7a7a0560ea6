"""The base classes of every config schema."""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from steadytrain.config.projects import make_importable
from steadytrain.errors import InputError, suggest

T = TypeVar("T")


class Section(BaseModel):
    """A typed part of the config. It refuses unknown keys, wrong types and impossible values."""

    model_config = ConfigDict(
        allow_inf_nan=False,
        validate_assignment=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        extra="forbid",
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            valid = [field.alias or name for name, field in cls.model_fields.items()]
            for key in values:
                if key not in valid and key not in cls.model_fields:
                    context = {"key": str(key), "valid": valid}
                    raise PydanticCustomError("unknown_key", "unknown key '{key}'", context)
        return values

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_flags_as_numbers(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        """Numbers may be written as "200" or 1e3, but `true` is not 1."""
        checked = handler(value)
        if isinstance(value, bool) and type(checked) in (int, float):
            raise ValueError("it should be a number")
        return checked


class Component(Section):
    """A section whose `_target_` names the subclass that checks it and builds from it."""

    target: str | None = Field(None, alias="_target_")
    """The dotted path of the config class that builds this part."""

    @model_validator(mode="wrap")
    @classmethod
    def _become_target(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(values, dict) and isinstance(values.get("_target_"), str):
            target = import_class(values["_target_"], cls)
            if target is not cls:
                return target.model_validate(values)
        if isinstance(values, dict) and inspect.isabstract(cls):
            raise ValueError(f"set _target_ to a subclass of {cls.__name__} that builds it")
        return handler(values)


def import_class(path: str, base: type[T]) -> type[T]:
    """The class at a dotted path. It must subclass `base`, so a config can call nothing else."""
    found = _import(path, "class, such as my_module.MyClass")
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"'{path}' does not fit here: it must be a subclass of {base.__name__}.")
    if lacking := sorted(getattr(found, "__abstractmethods__", ())):
        raise InputError(f"'{path}' needs these methods: {', '.join(lacking)}. Add them.")
    return found


def import_function(path: str) -> Callable[..., Any]:
    """Not one of Python's own, through which a stored config could run a command."""
    found = _import(path, "function, such as my_module.read")
    if not inspect.isfunction(found) or found.__module__.split(".")[0] in sys.stdlib_module_names:
        raise InputError(f"'{path}' does not fit here: it must be a function of your own.")
    return found


def _import(path: str, example: str) -> Any:
    module_name, _, name = path.rpartition(".")
    if not module_name or module_name.startswith("."):
        raise InputError(f"'{path}' is not a dotted path to a {example}.")
    make_importable(module_name)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"Cannot import '{path}': {error}. Install it, or run from the folder that holds it."
        ) from error
    except SyntaxError as error:
        raise InputError(f"Cannot import '{path}': {error}.") from error
    found = getattr(module, name, None)
    if found is None and module_name == "__main__":
        raise InputError(
            f"'{name}' was defined in a script or notebook. Define it there again or, for a "
            f"recipe, move it to a module and add recipe._target_=my_module.{name}"
        )
    if found is None:
        names = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"Module '{module_name}' has no '{name}'. {suggest(name, names)}")
    return found
