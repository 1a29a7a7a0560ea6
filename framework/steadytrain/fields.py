"""Types for the fields of a `Section`."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

__all__ = ["AbsolutePath", "FolderOrHubName", "Names", "Share"]


def _absolute_folder(name: str) -> str:
    path = os.path.expanduser(name)  # noqa: PTH111 (it never raises)
    return str(Path(path).absolute()) if os.path.isdir(path) else name  # noqa: PTH112


# Absolute, so that a stored config means the same from any folder.
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
FolderOrHubName = Annotated[str, Field(min_length=1), AfterValidator(_absolute_folder)]
Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Share = Annotated[float, Field(ge=0, lt=1)]
