"""Types for the fields of a `Section`."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from steadytrain.paths import local_path, path_fault

__all__ = ["AbsolutePath", "FolderOrHubName", "Names", "Share"]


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
    str, Field(min_length=1), AfterValidator(_possible), AfterValidator(_absolute_folder)
]
Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Share = Annotated[float, Field(ge=0, lt=1)]
