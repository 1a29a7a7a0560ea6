"""Real processes under DDP. Only the first micro-batch of rank 1 is ever at fault."""

import json
import math

import pytest

from helpers import REPO
from hosts import HOSTS
from launching import finished, on_loopback, torchrun

in_each_host = pytest.mark.parametrize("host", HOSTS)
in_half_precision = pytest.mark.parametrize("precision", ["bf16", "fp16"])


@pytest.fixture(scope="module")
def ranks(made_once):
    def launch(folder):
        script = [
            *on_loopback(),
            "--nproc-per-node=2",
            REPO / "tests/fixtures/hosts_on_ranks.py",
            folder,
        ]
        output = finished(process := torchrun(folder, *script, CUDA_VISIBLE_DEVICES=""))
        assert process.returncode == 0, output

    folder = made_once("hosts-on-ranks", launch)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


def agreed(ranks, host, name):
    assert ranks[0][host][name] == ranks[1][host][name]
    return ranks[0][host][name]


@in_each_host
@in_half_precision
def test_a_healthy_run_is_the_unguarded_one(ranks, host, precision):
    guarded, plain = (agreed(ranks, host, f"{precision} healthy {k}guarded") for k in ("", "un"))
    assert (guarded["weights"], guarded["loss_scale"]) == (plain["weights"], plain["loss_scale"])
    assert (0 < guarded["counts"]["loss_scale_overflows"] < 5) == (precision == "fp16")


@in_each_host
def test_unguarded_one_ranks_nan_ruins_bf16_weights_and_lowers_the_fp16_scale(ranks, host):
    for rank in ranks:
        assert all(map(math.isnan, rank[host]["bf16 faulty unguarded"]["weights"]))
        in_fp16 = rank[host]["fp16 faulty unguarded"]
        # The scaler skips the step, and DDP overwrites the bad buffers with those of rank 0.
        assert in_fp16["is_finite"] and in_fp16["loss_scale"] <= 16


@in_each_host
@in_half_precision
def test_all_ranks_skip_and_the_sample_is_named(ranks, host, precision):
    found = agreed(ranks, host, f"{precision} faulty guarded")
    assert found["is_finite"]
    assert (found["counts"]["skipped_steps"], found["counts"]["spikes"]) == (3, 1)
    files = [[f"train_dataset[{n}]"] if host == "transformers" else [] for n in (38, 70)]
    assert found["reports"] == [
        [3, "bad_input", [2], files[0]],
        [5, "undefined_operation", [2], files[1]],
    ]
    assert found["loss_scale"] in (None, 64)


@in_each_host
def test_all_ranks_heal_and_keep_the_cure(ranks, host):
    healed, resumed = agreed(ranks, host, "healed"), agreed(ranks, host, "resumed")
    assert [healing["step"] for healing in healed["cures"]] == [1]
    assert (resumed["cures"], resumed["reports"]) == (healed["cures"], [])
    assert (resumed["counts"]["skipped_steps"], resumed["is_finite"]) == (0, True)
    assert resumed["weights"] != healed["weights"]


def test_several_prepared_models_share_a_guard(ranks):
    assert ranks[0]["two models"] == ranks[1]["two models"]
    assert ranks[0]["two models"][:3] == [[1], False, True]
