"""Where the YAML files are. Quick to import, because `--help` lists them."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel holds conf/ inside the package. A checkout has a symlink there, which Windows may not
# make. Its conf/ is read in place, so edits apply at once.
_INSIDE = _PACKAGE / "conf"
SHIPPED_CONF = _INSIDE.resolve() if _INSIDE.is_dir() else _PACKAGE.parents[1] / "conf"
WHOLE_RUN_GROUPS = ("recipe", "experiment", "hparams_search")
"""Their files set keys of the whole config, and name its recipe."""


def group_options(*folders: Path) -> dict[str, list[str]]:
    """Each config group in these folders, with the names of its options."""
    groups: dict[str, set[str]] = {}
    for folder in folders:
        for file in folder.glob("*/**/*.yaml"):
            group, _, option = file.relative_to(folder).with_suffix("").as_posix().partition("/")
            groups.setdefault(group, set()).add(option)
    return {group: sorted(options) for group, options in sorted(groups.items())}
