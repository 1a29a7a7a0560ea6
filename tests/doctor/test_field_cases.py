"""The public bug reports of tests/fixtures/field that need no download, and are quick."""

import pytest
import torch

from field import healthy, samples, scoring, silent, weights  # noqa: F401
from field.case import CASES

NAMES = [
    *("all_labels_ignored", "lstm_ctc_silent_clip", "rnnt_one_frame_clip", "packed_corrupt_mel"),
    *("distribution_refuses_nan", "contrastive_lone_speaker", "zero_snr_draw", "clip_temperature"),
    *("adam_in_fp16", "bf16_updates_vanish", "checkpointing_cuts_lora", "ctc_without_log_softmax"),
    *("nan_only_when_compiled", "wav2vec2_short_clip", "unet_lora_fp8", "transducer_bf16"),
]


@pytest.mark.parametrize("name", NAMES)
def test_the_doctor_is_right(name):
    case = CASES[name]()
    report = scoring.diagnose(case)
    torch.compiler.reset()
    assert [mark for mark, is_right in scoring.marks(case, report).items() if not is_right] == []
    assert report.replays <= 25
    assert ("samples named" in report.advice) <= bool(report.samples)
