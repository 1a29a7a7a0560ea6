"""The order of samples in blocks and in a weighted mix, and training on those."""

import json
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from helpers import CPU, assert_same, fine_tune, read_rows, write_captioned, write_manifest
from shard_files import as_shards, picture, sound, write_parquet, write_tar
from steadytrain import DataConfig
from steadytrain.batching.dataset import Blocks
from steadytrain.batching.holding_out import hold_out
from steadytrain.batching.identity import Identities
from steadytrain.batching.loading import Loader, Position
from steadytrain.batching.order import Split
from steadytrain.data import Batch, Dataset, SpeechDataConfig, read_audio, read_speech
from steadytrain.data.formats.shards import members as row_groups
from steadytrain.report.samples import _sound


class Stored(Dataset):
    """In row groups of 100 bytes."""

    batch_size = 4

    def __init__(self, corpora, group=10):
        self.corpus_numbers = np.repeat(range(len(corpora)), corpora)
        self.sizes = np.random.default_rng(0).uniform(0.5, 1, len(self))
        self.blocks = Blocks(-1 - np.arange(len(self)) // group, np.full(len(self), 100))

    def __len__(self):
        return len(self.corpus_numbers)

    def sample_keys(self):
        return ((f"n{index}", "") for index in range(len(self)))

    def batch(self, indices, rngs, training):
        return Batch([f"{n} {rng.random()}" for n, rng in zip(indices, rngs, strict=True)], {})


def drawn(split, epoch):
    return np.concatenate(list(split.epoch(0, epoch))) % len(split.dataset)


@given(st.integers(1, 200), st.integers(1, 30), st.integers(1, 1000))
def test_every_sample_comes_once_and_few_blocks_are_open(count, group, window):
    order = drawn(Split.whole(Stored([count], group), window), 0)
    assert sorted(order) == list(range(count))
    spans = [np.flatnonzero(order // group == block)[[0, -1]] for block in set(order // group)]
    most_open = max(sum(first <= place <= last for first, last in spans) for place in range(count))
    assert most_open <= max(window // 100, 1)


def test_blocks_meet_others_in_each_epoch():
    split = Split.whole(Stored([400]), 500)
    first, second = (set(drawn(split, epoch)[:50] // 10) for epoch in range(2))
    assert len(first) == 5 and first != second
    assert np.mean([len(set(batch // 10)) for batch in split.epoch(0, 0)]) > 2.5


@pytest.mark.parametrize("has_blocks", [False, True])
def test_a_mix_has_its_shares_and_goes_through_each_corpus(has_blocks):
    dataset = Stored([370, 30])
    dataset.blocks = dataset.blocks if has_blocks else None
    split = Split(dataset, np.arange(400), window_bytes=800, weights=[1, 3])
    epochs = [drawn(split, epoch) for epoch in range(4)]
    for part in np.split(np.concatenate(epochs), 8):
        assert np.mean(part >= 370) == pytest.approx(0.75, abs=0.1)
    counts = Counter(np.concatenate(epochs).tolist())
    assert Counter(counts[n] for n in range(370)) == {1: 340, 2: 30}
    assert {counts[n] for n in range(370, 400)} == {40}


def test_repeats_get_their_own_draws_on_any_number_of_ranks():
    split = Split(Stored([30, 2]), np.arange(32), window_bytes=300, weights=[1, 1])

    def ids(start, rank=0, ranks=1):
        batches = islice(Loader(0, 1, 0, CPU, rank, ranks).for_training(split, start), 12)
        real = ([b for b in batch.micro_batches if any(b.sample_weights())] for batch in batches)
        return [[name for part in parts for name in part.ids] for parts in real]

    whole = ids(Position())
    assert len({name for batch in whole for name in batch}) == sum(map(len, whole))
    by_rank = zip(*(ids(Position(), rank, 3) for rank in range(3)), strict=True)
    assert [[name for part in parts for name in part] for parts in by_rank] == whole
    assert ids(Position(0, 2))[:10] == whole[2:]


def test_held_out_samples_come_from_few_row_groups():
    dataset, config = Stored([5000]), DataConfig(shuffle_mb=500e-6, max_held_out=30)
    train, valid = hold_out(dataset, Identities.of(dataset), config, {})
    assert (len(train), len(valid), len(set(valid // 10))) == (4970, 30, 5)


def test_a_large_corpus_holds_out_the_same_names_in_any_order(monkeypatch):
    monkeypatch.setattr("steadytrain.batching.identity.MANY_SAMPLES", 10)

    def held(names, seed=0):
        dataset = Stored([len(names)])
        dataset.blocks, dataset.sample_keys = None, lambda: ((f"n{n}", "") for n in names)
        valid = hold_out(dataset, Identities.of(dataset), DataConfig(split_seed=seed), {})[1]
        return set(names[valid].tolist())

    names = np.arange(400)
    assert len(held(names)) == 20 and held(names) == held(names[::-1]) != held(names, seed=1)


def test_each_row_group_is_read_once_into_a_bounded_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr("steadytrain.data.formats.shards.parquet.STRETCH_BYTES", 1)
    monkeypatch.setattr("steadytrain.data.formats.shards.parquet._FOOTERS_IN_A_BLOCK", 0)
    rows = [{"audio": sound(number), "text": "a"} for number in range(60)]
    path = write_parquet(tmp_path / "a.parquet", rows, row_group_size=5)
    utterances = read_speech(path, "train", config=SpeechDataConfig(shuffle_mb=0.06))
    (dataset := Stored([60])).blocks = utterances.blocks
    reads, opened = [], row_groups.open_parquet
    monkeypatch.setattr(row_groups, "open_parquet", lambda file: reads.append(1) or opened(file))
    for index in drawn(Split.whole(dataset, 60_000), 0):
        read_audio(utterances[index].clip, 16_000)
        assert row_groups.ROW_GROUPS._bytes <= 60_000
    assert len(reads) == 12


@pytest.mark.parametrize(("recipe", "kind"), [("asr_ctc", "tar"), ("speech_dit", "parquet")])
def test_training_on_shards_is_training_on_their_files(cli, tones, other_tones, recipe, kind):
    shards = as_shards(tones, Path("set"), kind)
    runs = [
        cli.train(recipe, f"data.train={data}", f"data.valid={other_tones}", steps=2)
        for data in (tones, shards)
    ]
    assert_same(*(run.weights for run in runs))


def test_a_mix_of_shards_and_files_resumes_exactly_and_is_logged(cli, tones, other_tones):
    shards, few = as_shards(tones, Path("set"), "parquet"), Path("few.jsonl")
    write_manifest(few, read_rows(tones)[:4])
    settings = [f"data.train=[{shards}/{{00,01,02,03}}.parquet,{few}]", "data.weights=[1,1]"]
    settings += [
        f"data.valid={as_shards(other_tones, Path('valid'), 'parquet')}/00.parquet",
        "data.shuffle_mb=0.5",
        "checkpoint.every_steps=4",
    ]
    whole = cli.train("asr_ctc", *settings, "checkpoint.keep=9", steps=12)
    assert "few.jsonl: 4 samples, 0.000" in whole.err and "50% of those drawn" in whole.err
    done = f"{whole.summary['epochs'] * 22 / 4:.2g} epochs done"
    assert done in whole.err
    shutil.copytree(whole.dir, "resumed", symlinks=True)
    for name in ("checkpoints/step-00000008", "checkpoints/step-00000012"):
        shutil.rmtree(f"resumed/{name}")
    Path("resumed/summary.json").unlink()
    resumed = cli.train("asr_ctc", *settings, "data.workers=2", steps=12, into="resumed")
    assert "Resuming after step 4" in resumed.err
    assert_same(resumed.weights, whole.weights)
    record = read_rows(next(whole.dir.glob("results/valid*")))[0]
    assert _sound(record).startswith("data:audio/mpeg")
    lines = cli("transcribe", whole.dir, f"{shards}/0[01].parquet", "--json").out.splitlines()
    assert [json.loads(line)["id"] for line in lines] == [f"u{n}" for n in range(20)]


def test_weights_must_match_the_corpora(cli):
    result = cli.train("asr_ctc", "data.weights=[1,2]")
    assert result.status == 2 and "one number for each path in data.train" in result.err


def test_the_doctor_names_a_sample_by_shard_and_key(cli, tones, other_tones):
    soundfile.write("bad.wav", np.full(8000, np.nan), 16_000, "FLOAT")
    write_tar("set/04.tar", {"bad.wav": Path("bad.wav").read_bytes(), "bad.txt": "do"})
    shards = as_shards(tones, Path("set"), "tar")
    run = cli.train("asr_ctc", f"data.train={shards}", f"data.valid={other_tones}", steps=9)
    assert "04.tar (bad.wav)" in next(run.dir.glob("incidents/*/report.json")).read_text()
    assert "04.tar (bad.wav)" in cli("diagnose", run.dir).out


def test_a_dit_trains_on_a_mix_of_shards(cli):
    for first, name in enumerate(("cat", "dog")):
        rows = [{"image": picture(number), "label": name} for number in range(first, 40, 2)]
        write_parquet(f"{name}.parquet", rows)
    run = cli.train("dit", "data.train=[cat.parquet,dog.parquet]", "data.weights=[1,3]", steps=2)
    assert run.status == 0 and "2 classes" in run.err and "74.4% of those drawn" in run.err


def test_a_lora_trains_on_a_tar_as_on_its_folder(cli, pipeline):
    write_captioned(Path("images"))
    write_tar("a.tar", {file.name: file.read_bytes() for file in sorted(Path("images").iterdir())})
    for name in ("images", "a.tar"):
        assert cli("train", *fine_tune(pipeline("flux"), name), f"run.dir=of-{name}").status == 0
    assert_same(*map(load_file, Path().glob("of-*/model.safetensors")))
