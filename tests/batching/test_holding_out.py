"""The held-out set outlasts changes to the corpus, and those are noticed."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from helpers import REPO, read_rows, write_manifest
from steadytrain import DataConfig, InputError
from steadytrain.batching.splits import load_splits
from steadytrain.data import Dataset
from steadytrain.store import migrations


class Named(Dataset):
    batch_size = 4

    def __init__(self, names, groups=None, has_keys=True):
        self.names, self.groups, self.has_keys = list(names), groups, has_keys

    def __len__(self):
        return len(self.names)

    def sample_keys(self):
        return ((name, "text") for name in self.names) if self.has_keys else None

    def batch(self, indices, rngs, training):
        raise AssertionError("splitting must not load samples")


def split(dataset, assets, **keys):
    """The names for training and for validation."""
    run = SimpleNamespace(accept_data_change=keys.pop("accept_data_change", False))
    config = SimpleNamespace(data=DataConfig(**keys), run=run)
    recipe = SimpleNamespace(config=config, assets=assets)
    recipe.dataset = lambda name: dataset if name == "train" else None
    splits = load_splits(recipe, ["train", "valid"])
    assets |= json.loads(json.dumps(assets))
    return [{dataset.names[index] for index in each.indices} for each in splits.values()]


NAMES = [f"/data/speaker{number % 7}/{number // 7}" for number in range(100)]


@given(st.permutations(NAMES), st.integers(0, 5), st.integers(0, 30))
def test_no_sample_changes_sides(shuffled, removed, added):
    train, valid = split(Named(NAMES), assets := {}, valid_share=0.1)
    assert (len(train), len(valid)) == (90, 10)
    assert split(Named(shuffled), {}, valid_share=0.1) == [train, valid]
    now = [*shuffled[removed:], *(f"/data/new/{number}" for number in range(added))]
    moved = Named(name.replace("/data", "/mnt/other/place") for name in now)
    _, later = split(moved, assets, valid_share=0.1)
    assert {name.replace("/mnt/other/place", "/data") for name in later} == valid & set(now)


def test_a_run_of_the_first_release_keeps_its_split_and_then_finds_it_by_name():
    names = NAMES[::-1]
    drawn = {names[index] for index in np.random.default_rng(0).permutation(100)[:5]}
    assets = migrations.assets({"training_samples": 100})
    assert split(Named(names), assets, max_held_out=2)[1] == drawn
    assert split(Named(NAMES), assets)[1] == drawn


def test_a_stored_run_scores_as_it_did(cli):
    run = shutil.copytree(REPO / "tests/released/0.1.0/dit", "run", symlinks=True)
    stored = json.loads((REPO / "tests/released/0.1.0/dit/summary.json").read_text())["metrics"]
    assert json.loads(cli("eval", run, "--json").out) == pytest.approx(stored, rel=1e-4)


def test_the_cap_holds_unless_a_share_is_given():
    many = Named(map(str, range(40_000)))
    assert [len(part) for part in split(many, {})] == [39_000, 1000]
    assert len(split(many, {}, valid_share=0.05)[1]) == 2000
    assert len(split(many, {}, valid_share=0.05, max_held_out=7)[1]) == 7
    speakers = Named(many.names, groups=[name[-1] for name in many.names])
    train, valid = split(speakers, {})
    assert (len(train), len(valid)) == (36_000, 1000)
    assert not {name[-1] for name in train} & {name[-1] for name in valid}


def test_copies_of_a_sample_stay_on_one_side():
    train, valid = split(Named(NAMES * 2), {}, valid_share=0.1)
    assert len(valid) == 10 and not train & valid


def test_seeds_groups_and_datasets_without_keys(caplog):
    assert split(Named(NAMES), {}, split_seed=1) != split(Named(NAMES), {})
    first = split(Named(NAMES, has_keys=False), assets := {})
    grown = Named([*NAMES, "new"], has_keys=False)
    with pytest.raises(InputError, match="samples that were trained on may now be held out"):
        split(grown, assets)
    assert split(grown, assets, accept_data_change=True)[1] == first[1]
    assert "may include samples it has trained on" in caplog.text
    with pytest.raises(InputError, match="may have been trained on"):
        split(grown, assets, valid_share=0.5)
    with pytest.raises(InputError, match=r"Set data\.valid"):
        split(Named(["one"]), {})


def test_a_split_that_would_leak_is_refused():
    with pytest.raises(InputError, match="trained with nothing held out"):
        split(Named(NAMES), {"training_samples": 100, "training_data": {"by_position": False}})
    split(Named(NAMES, groups=[name[13] for name in NAMES]), assets := {})
    with pytest.raises(InputError, match="other speakers or groups, so samples that were trained"):
        split(Named(NAMES, groups=[name[-1] for name in NAMES]), assets)


def test_a_list_of_image_folders_in_another_order(cli, tmp_path):
    for number in range(40):
        (folder := tmp_path / "ab"[number % 2] / "cat").mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 6 * number).save(folder / f"{number // 2}.png")
    loss = cli.train("dit", "data.train=[a,b]", into="run").summary["metrics"]["valid/loss"]
    scored = json.loads(cli("eval", "run", "data.train=[b,a]", "--json").out)
    assert scored["valid/loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("name", ["asr_ctc", "speech_dit"])
def test_a_sorted_or_edited_manifest(cli, tones, tmp_path, name):
    rows = read_rows(tones)
    data = f"data.train={write_manifest(tmp_path / 'm.jsonl', rows)}"
    run = cli.train(name, data, into="run")
    loss = run.summary["metrics"]["valid/loss"]
    rows = sorted(rows, key=lambda row: row["text"])
    write_manifest(tmp_path / "m.jsonl", [row | {"id": n} for n, row in enumerate(rows)])
    scored = cli("eval", "run", "--json")
    assert json.loads(scored.out)["valid/loss"] == pytest.approx(loss, rel=1e-4)
    assert "in another order" in scored.err
    assert "compete" not in cli.train(name, data, steps=5, into="run").err
    write_manifest(tmp_path / "m.jsonl", [row | {"text": "do"} for row in rows])
    assert "transcripts or classes differ" in cli("eval", "run").err
