"""Types for the fields of a `Section`."""

import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from steadytrain._util.paths import local_path, path_fault

__all__ = ["AbsolutePath", "FolderOrHubName", "Names", "Option", "Share"]


@dataclass(frozen=True)
class Option:
    """Lets a command set a field: `top_k: Annotated[int, Option("sample")] = 5` adds `--top-k`.

    An option takes one value. `eval` has those of `transcribe`. One of `sample` is also a keyword
    of `TrainedModel.sample` and `TrainedModel.speak`, unless it is a path.
    """

    command: Literal["sample", "transcribe"]
    _: KW_ONLY
    name: str | None = None
    """With underscores, such as `top_k`. None: the field's name."""
    metavar: str = "VALUE"
    help: str | None = None
    """None: the field's docstring."""
    needs: str | None = None
    """The name of another option. This one is refused while that one's key is null."""
    limits_memory: bool = False
    """If the command runs out of memory, advise a smaller value."""
    is_text: bool = False
    """Take the value as it is typed, even if it has commas, quotes or brackets."""


class MayBePath:
    """Marks text that can be a path, so that an override of it is taken as typed."""


def _possible(path: Any) -> Any:
    if isinstance(path, str | Path) and (fault := path_fault(path)):
        raise ValueError(fault)
    return path


def _absolute_folder(name: str) -> str:
    path = os.path.expanduser(name)  # noqa: PTH111 (it never raises)
    return str(Path(path).absolute()) if os.path.isdir(path) else name  # noqa: PTH112


# Absolute, so that a stored config means the same from any folder.
AbsolutePath = Annotated[
    Path, BeforeValidator(_possible), AfterValidator(lambda path: local_path(path).absolute())
]
FolderOrHubName = Annotated[
    str,
    Field(min_length=1),
    AfterValidator(_possible),
    AfterValidator(_absolute_folder),
    MayBePath(),
]
Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Share = Annotated[float, Field(ge=0, lt=1)]
