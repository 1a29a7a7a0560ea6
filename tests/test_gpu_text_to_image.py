"""recipe=text_to_image on CUDA."""

import pytest
import torch
from test_gpu import CUDA

import pipelines
import steadytrain
from helpers import fine_tune

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("precision", "base"), [("fp16", "auto"), ("auto", "fp8")])
@pytest.mark.parametrize("name", pipelines.PIPELINES)
def test_a_lora_learns_and_draws_a_new_prompt(pipeline, captioned, tmp_path, name, precision, base):
    settings = [f"trainer.device={CUDA}", f"trainer.precision={precision}", "optim.lr=3e-2"]
    settings += [f"model.base_dtype={base}", "trainer.activation_checkpointing=true"]
    settings += ["trainer.max_steps=30", "sampling.previews=true", f"run.dir={tmp_path}/run"]
    run = steadytrain.train(*fine_tune(pipeline(name), captioned), *settings)
    assert (run.summary["outcome"], run.summary["skipped_steps"]) == ("learned", 0)
    trained = steadytrain.load(run.dir, f"trainer.device={CUDA}")
    (picture,) = trained.generate(f"a tall stripe {tmp_path.name}")
    assert picture.size == (16, 16)
    assert {p.device.type for p in trained.model.parameters()} == {torch.device(CUDA).type}
