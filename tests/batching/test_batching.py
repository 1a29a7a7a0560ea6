"""Which samples go together."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from steadytrain._util.seeding import order_rng, sample_rng
from steadytrain.batching.order import Split
from steadytrain.data import Dataset, collate


class Lengths(Dataset):
    def __init__(self, lengths, batch_size=10, sized=True, groups=None):
        self.count, self.batch_size, self.groups = len(lengths), batch_size, groups
        self.sizes = np.array(lengths) if sized else None

    def __len__(self):
        return self.count

    def batch(self, indices, rngs, training):
        raise AssertionError("planning must not load samples")


@given(st.lists(st.floats(0.1, 15), min_size=1, max_size=60), st.booleans())
def test_an_epoch_holds_each_sample_once_within_the_limit(lengths, sized):
    batches = Split.whole(Lengths(lengths, sized=sized)).batches(order_rng(0, 0))
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    for batch in batches:
        longest = max(lengths[index] for index in batch) if sized else 1
        assert len(batch) == 1 or longest * len(batch) <= 10


def test_bucketing_pads_little_and_varies_between_epochs():
    lengths = np.random.default_rng(0).uniform(1, 15, 2000)
    split = Split.whole(Lengths(lengths, batch_size=100))
    first, again, second = ([set(b) for b in split.batches(order_rng(0, e))] for e in (0, 0, 1))
    assert sum(lengths[list(batch)].max() * len(batch) for batch in first) < 1.12 * lengths.sum()
    assert first == again
    assert not any(batch in first for batch in second)


def test_each_seed_epoch_and_sample_has_its_own_draws():
    places = [(s, e, i) for s in (0, 1) for e in (None, 0, 1) for i in (0, 1)]
    assert len({sample_rng(*place).random() for place in places}) == len(places)


def test_collate_pads_and_picks_a_dtype_that_holds_every_row():
    found = collate([{"a": [], "b": [1, 2], "c": 1}, {"a": [3], "b": [0.5], "c": 2}])
    assert {name: (tensor.tolist(), str(tensor.dtype)) for name, tensor in found.items()} == {
        "a": ([[0], [3]], "torch.int64"),
        "b": ([[1, 2], [0.5, 0]], "torch.float32"),
        "c": ([1, 2], "torch.int64"),
    }
