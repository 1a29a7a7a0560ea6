"""The limits of the caches on disk, and clearing them."""

import os

import numpy as np
import pytest
import torch

from steadytrain import InputError
from steadytrain._util.paths import cache_folder
from steadytrain.data import ArrayCache, TensorCache


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def computed(keys, megabytes=None):
    """Each entry has 0.1 MB."""
    cache, done = TensorCache("things", megabytes and megabytes / 1000), []
    cache.fill(cache.lacks(keys), lambda key: done.append(key) or {"x": torch.ones(25_000)})
    for file in cache_folder("things").glob("*/*"):  # the clock may be too coarse to order them
        os.utime(file, ns=(0, file.stat().st_mtime_ns - 10**9))
    return "".join(done)


def test_the_least_recently_used_entries_of_other_runs_make_room():
    assert [computed("ab"), computed("cd"), computed("ab")] == ["ab", "cd", ""]
    assert computed("ef", 0.45) == "ef"
    assert computed("abcdef") == "cd"


def test_a_run_that_cannot_fit_is_refused_early():
    with pytest.raises(InputError, match=r"data\.disk_cache_gb=0\.005"):
        computed([str(number) for number in range(1000)], 5)
    assert len(list(cache_folder("things").glob("*/*"))) < 20


def test_a_truncated_entry_is_computed_again():
    computed("a")
    (file,) = cache_folder("things").glob("*/*")
    file.write_bytes(file.read_bytes()[:-1])
    assert computed("a") == "a"


def test_an_array_cache_keeps_its_own_files_whatever_the_limit():
    for key, limit_gb, files in [("a", None, 1), ("b", None, 2), ("c", 1e-9, 1)]:
        (cache := ArrayCache("rows", key, ["x"], limit_gb)).fill(lambda rows: np.ones((1, 9)))
        assert len(list(cache_folder("rows").glob("*/*"))) == files and cache[0].sum() == 9


def test_the_command_lists_and_clears_results_only(cli):
    computed("ab")
    (record := cache_folder("own_code/x")).parent.mkdir(), record.touch()
    assert "0.2 MB" in cli("cache").out and computed("ab") == ""
    assert "Did you mean 'things'" in cli("cache", "--clear", "thing").err
    assert cli("cache", "--clear").status == 0 and computed("ab") == "ab" and record.exists()
