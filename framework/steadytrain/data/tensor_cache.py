"""A disk cache of named tensors of any shape, one file for each entry."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from steadytrain.data.cache import (
    ProgressLog,
    digest,
    drafted,
    in_rank_order,
    make_room,
    mark_used,
    removed,
)
from steadytrain.errors import InputError
from steadytrain.paths import cache_folder

_ENTRIES_TO_ESTIMATE_FROM = 16

Entry = dict[str, Tensor]


class TensorCache:
    """A key is text that covers all of an entry's inputs.

    To stay within `limit_gb`, it removes the least recently used entries of other runs.
    """

    def __init__(self, name: str, limit_gb: float | None = None) -> None:
        self._folder, self._limit_gb = cache_folder(name), limit_gb
        self._in_use: dict[Path, int] = {}

    def lacks(self, keys: Sequence[str]) -> list[str]:
        """Those to compute, in this rank's order. The others count as in use from now on."""
        return [key for key in in_rank_order(list(dict.fromkeys(keys))) if not self._claim(key)]

    def fill(
        self,
        keys: Sequence[str],
        compute: Callable[[str], Mapping[str, Tensor] | None],
        title: str = "tensors",
    ) -> None:
        """`keys` are from `lacks`. If `compute` gives None, nothing is stored.

        `title` names the work in the log.
        """
        start, room = sum(self._in_use.values()), 0.0
        used, progress = start, ProgressLog(title)
        for done, key in enumerate(keys, 1):
            if self._claim(key):  # another rank has been here
                used += self._in_use[self._file(key)]
                continue
            progress.note(f"{done:,} of {len(keys):,}")
            if (entry := compute(key)) is not None:
                content = save({name: t.detach().cpu().contiguous() for name, t in entry.items()})
                used += len(content)
                expected = start + (used - start) / done * len(keys)
                self._check_fits(expected if done >= _ENTRIES_TO_ESTIMATE_FROM else used)
                if used > room:
                    room = expected
                    make_room(self._folder, self._limit_gb, self._in_use, room)
                with drafted(self._file(key)) as draft:
                    draft.write_bytes(content)
                self._in_use[self._file(key)] = len(content)
        make_room(self._folder, self._limit_gb, self._in_use, used)

    def __getitem__(self, key: str) -> Entry:
        file = self._file(key)
        try:
            content = file.read_bytes()
        except FileNotFoundError as error:
            raise removed(error) from None
        mark_used(file)
        return load(content)

    def _file(self, key: str) -> Path:
        name = digest(key)
        return self._folder / name[:2] / f"{name[2:]}.safetensors"

    def _claim(self, key: str) -> bool:
        file = self._file(key)
        try:
            with safe_open(file, "pt"):  # it refuses a truncated file
                self._in_use[file] = file.stat().st_size
        except (OSError, SafetensorError):
            return False
        mark_used(file)
        return True

    def _check_fits(self, size: float) -> None:
        if self._limit_gb and size > self._limit_gb * 1e9:
            raise InputError(
                f"This run needs at least {size / 1e9:.3g} GB in {self._folder}, which is over "
                f"data.disk_cache_gb={self._limit_gb:g}. Raise that."
            )
