"""On a GPU, speech is padded to a multiple of frames."""

import pytest
import torch

from helpers import build, on_cpu_and_gpu


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        ["asr_ctc", "model.dropout=0"],
        ["asr_ctc", "model.subsampling=1", "model.dropout=0"],
        ["speech_dit"],
    ],
)
def test_it_changes_no_output_and_leaves_few_shapes(tones, settings, training):
    recipe, model, _ = build(settings[0], tones, *settings[1:])
    outputs, shapes = [], set()
    model.train(training).register_forward_hook(lambda *call: outputs.append(call[2]))
    for indices in ([0], [1, 2], [3], [4, 5, 6], [7], [8]):
        plain, padded = on_cpu_and_gpu(recipe, indices, training)
        losses = [recipe.losses(model, batch).values.detach() for batch in (plain, padded)]
        torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
        exact, found = (out[0] if isinstance(out, tuple) else out for out in outputs[-2:])
        assert found.shape[1] % 8 == 0 <= found.shape[1] - exact.shape[1] < 8
        for row, frames in enumerate(plain.tensors.get("frames", plain.tensors.get("lengths"))):
            torch.testing.assert_close(found[row, :frames], exact[row, :frames], rtol=0, atol=1e-5)
        shapes.add((found.shape[1], next(iter(padded.tensors.values())).shape[1]))
    assert len(shapes) == len({frames for frames, _ in shapes})
