"""Packages that bring config groups: those installed, and that of the working folder.

Each names itself under the entry point `steadytrain.recipes`, and has a `conf` folder. Nothing here
runs their code, because the working folder may be a download.
"""

import importlib.metadata
import importlib.util
import logging
import sys
import tomllib
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from steadytrain._util.text import whole_text
from steadytrain.errors import InputError

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "steadytrain.recipes"


def project_folders() -> list[Path]:
    """The working folder's project comes first, and need not be installed."""
    installed = [entry.module for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)]
    folders = map(_conf_of, dict.fromkeys([*_local_packages(), *sorted(installed)]))
    return [folder for folder in folders if folder]


def make_importable(module: str) -> None:
    """The working folder joins `sys.path` only for a module that it holds."""
    top = module.partition(".")[0]
    if top not in sys.modules and (root := _project_root(top)):
        if root not in sys.path[:2]:
            sys.path.insert(0, root)  # so that edits win over an installed copy
    elif not _installed_spec(top):
        roots = (root for root in _local_roots() if root not in sys.path)
        sys.path += [root for root in roots if PathFinder.find_spec(top, [root])]


def module_files(module: str) -> list[Path]:
    """The files and package folders that importing it would run, from the top down."""
    top, *inner = module.split(".")
    spec, files = _top_spec(top), list[Path]()
    while spec:
        folders = list(spec.submodule_search_locations or ())
        files += map(Path, folders or ([spec.origin] if spec.has_location and spec.origin else []))
        spec = PathFinder.find_spec(inner.pop(0), folders) if inner and folders else None
    return [file.absolute() for file in files]


def _top_spec(top: str) -> ModuleSpec | None:
    if top not in sys.modules and (root := _project_root(top)):
        return PathFinder.find_spec(top, [root])
    return _installed_spec(top) or PathFinder.find_spec(top, [*sys.path, *_local_roots()])


def _installed_spec(top: str) -> ModuleSpec | None:
    """A plain folder does not count, since the working folder could add to it."""
    if top in sys.modules:
        spec = getattr(sys.modules[top], "__spec__", None)
    else:
        spec = importlib.util.find_spec(top) if top else None
    return spec if spec and spec.origin else None


def _project_root(top: str) -> str | None:
    """The folder that holds this package, if the working folder's project names it."""
    is_named = any(name.partition(".")[0] == top for name in _local_packages())
    return next((root for root in _local_roots() if is_named and Path(root, top).is_dir()), None)


def _local_roots() -> list[str]:
    return [str(Path.cwd()), *([str(Path.cwd() / "src")] if _local_packages() else [])]


def _local_packages() -> list[str]:
    file = Path("pyproject.toml").absolute()
    if not (file.is_file() and ENTRY_POINT_GROUP in (text := whole_text(file))):
        return []  # another project's file is ignored, even if it is broken
    try:
        entries = tomllib.loads(text).get("project", {}).get("entry-points", {})
        return [name.partition(":")[0] for name in entries.get(ENTRY_POINT_GROUP, {}).values()]
    except (tomllib.TOMLDecodeError, AttributeError) as error:
        raise InputError(f"Cannot read the entry points of {file}: {error}. Fix it.") from None


def _conf_of(package: str) -> Path | None:
    for home in reversed(module_files(package)):
        if home.name == package.rpartition(".")[2] and (home / "conf").is_dir():
            return home / "conf"
    log.warning(
        "The entry point %s names '%s', which is not a package with a conf folder. Fix or "
        "reinstall its project.",
        *(ENTRY_POINT_GROUP, package),
    )
    return None
