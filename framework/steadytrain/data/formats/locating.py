"""Find the files that a manifest names."""

import filecmp
import os
import re
import shlex
import stat
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from steadytrain.batching.config import DataConfig
from steadytrain.errors import InputError

_ROOT_MARK = re.compile(r"^(\$data_root|\$?\{data_root\})[/\\]*")
_NAMES_COMPARED = 1000  # with each other folder, which takes several times as long as finding one


class Locator:
    """Works on strings, because pathlib would dominate the time to read a large manifest."""

    def __init__(
        self, folders: Sequence[Path], config: DataConfig, suffixes: Sequence[str] = ()
    ) -> None:
        """`folders` start with the manifest's. `suffixes` are tried on names that lack theirs."""
        ordered = [*filter(None, [config.root]), *folders, Path.cwd()]
        if config.new_prefix and not config.old_prefix:
            ordered = [config.new_prefix]
        self._folders = list(dict.fromkeys(f"{folder.absolute()}/" for folder in ordered))
        self._home = f"{folders[0].absolute()}/"
        # `data.root` is meant for the training data. Another manifest may have its own files.
        self._root = config.root and f"{config.root}/"
        self._root_decides = config.is_beside_training_data(folders[0])
        self._compared = 0
        self._suffixes = ["", *suffixes]
        self._cwd = None if Path.cwd() in map(Path.absolute, ordered[:-1]) else f"{Path.cwd()}/"
        self.has_used_cwd = False
        """Whether a file was found only because of the working directory."""
        self._old_prefix = (config.old_prefix or "").replace("\\", "/").rstrip("/")
        self._new_prefix = str(config.new_prefix or "")
        self._usual: tuple[str, str] | None = None

    def find(self, written: str) -> tuple[str, os.stat_result] | None:
        """A manifest's relative paths all start from one folder, which the first file settles."""
        name = self._rewritten(written)
        if name.startswith("/") and (status := _file_status(name)):
            return name, status
        usual = self._usual if self._compared >= _NAMES_COMPARED else None
        if usual and (status := _file_status(path := name.join(usual))):
            return path, status
        found: dict[str, tuple[str, os.stat_result, str]] = {}
        for folder, spelling, suffix in self._attempts(name):
            path = os.path.join(folder, spelling + suffix)  # noqa: PTH118
            if folder not in found and (status := _file_status(path)):
                if os.path.isabs(spelling):  # noqa: PTH117
                    return path, status
                found[folder] = path, status, suffix
        self._compared += 1
        self._refuse_two_meanings(written, {folder: each[0] for folder, each in found.items()})
        for folder, (path, status, suffix) in found.items():
            self._usual = self._usual or (folder, suffix)
            if folder == self._usual[0] or (self._is_own(folder) and self._is_own(self._usual[0])):
                self.has_used_cwd |= folder == self._cwd
                return path, status
        return None

    def _is_own(self, folder: str) -> bool:
        """The manifest's folder, or one in it such as clips/."""
        return folder.startswith(self._home)

    def _refuse_two_meanings(self, written: str, paths: dict[str, str]) -> None:
        first, *others = paths or [""]
        if first == self._root:
            if self._root_decides or first == self._home:
                return
            others = list(filter(self._is_own, others))
        for other in others:
            pair = paths[first], paths[other]
            if not (Path(pair[0]).samefile(pair[1]) or filecmp.cmp(*pair, shallow=False)):
                raise InputError(
                    f"{written}, which a table in {self._home} lists, could be {pair[0]} or "
                    f"{pair[1]}. Set data.new_prefix to the folder that its paths start from."
                )

    def is_moved(self, written: str) -> bool:
        return self._rewritten(written) != written

    def explain(self, written: str, what: str) -> str:
        """The message for a file that was not found."""
        name = self._rewritten(written).replace("\\", "/")
        if url := re.match(r"(?!file:)[a-z][a-z0-9+]+://[^/]*", name, re.IGNORECASE):
            keys = [f"data.old_prefix={url[0][:200]}", "data.new_prefix=FOLDER"]
            return f"The {what} {name[:200]} is a URL. Copy or mount it, and add {shlex.join(keys)}"
        parts = name.split("/")
        for cut in range(1, min(len(parts), 20)):
            tail = "/".join(parts[cut:])
            for folder in self._folders if not self._old_prefix and any(parts[:cut]) else ():
                if _file_status(folder + tail):
                    keys = [f"data.old_prefix={'/'.join(parts[:cut])}", f"data.new_prefix={folder}"]
                    return f"There is no {what} {name}. If it has moved, add {shlex.join(keys)}"
        return f"There is no {what} {self.expected(written)}. Fix the path, or set data.root."

    def expected(self, written: str) -> Path:
        """Where a file that was not found would most likely be."""
        name = self._rewritten(written).replace("\\", "/")
        return Path((self._usual or self._folders)[0], name[:1000])

    def _rewritten(self, written: str) -> str:
        if self._old_prefix:
            forward = written.replace("\\", "/")
            if forward.startswith(f"{self._old_prefix}/"):
                rest = forward[len(self._old_prefix) + 1 :]
                return f"{self._new_prefix}/{rest}" if self._new_prefix else rest
        return _ROOT_MARK.sub("", written) if written[:1] in "${" else written

    def _attempts(self, name: str) -> Iterator[tuple[str, str, str]]:
        forward = name.replace("\\", "/").removeprefix("file://")
        accents = [unicodedata.normalize(form, forward) for form in ("NFC", "NFD")]
        spellings = dict.fromkeys([name, *accents, os.path.expanduser(forward)])  # noqa: PTH111
        has_suffix = name.lower().endswith(tuple(self._suffixes[1:]))
        for folder in self._folders:
            for spelling in spellings:
                for suffix in [""] if has_suffix else self._suffixes:
                    yield folder, spelling, suffix


def _file_status(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None
