"""Activation checkpointing and compilation, together with the flags and the doctor."""

import pytest
import torch
from safetensors.torch import load_file

from helpers import build, dit_methods, hook, relative_error, stepper_for

RECOMPUTE, COMPILE = "trainer.activation_checkpointing=true", "trainer.compile=true"
FLAGS = ["stability=debug", "stability.grad_clamp=1e-3", "stability.fp32_modules=[blocks.1]"]


@pytest.fixture
def graphs():
    """Traces as the compiler does, but spares the tests a C++ build."""
    compiled = []

    def backend(graph, inputs):
        compiled.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        yield compiled


def first_gradient(cli, recipe, *overrides):
    run = cli.train(recipe, *hook("Probe"), *overrides, steps=1)
    assert run.status == 0, run.err
    return load_file(run.dir / "gradient.safetensors")["all"]


def test_recomputing_stores_less(recipe, tones):
    stored = []
    for setting in ([], [RECOMPUTE]):
        built, model, micro_batches = build(recipe, tones, *setting)
        stepper, sizes = stepper_for(built, model), []
        keep = lambda tensor, sizes=sizes: sizes.append(tensor.numel()) or tensor  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            assert stepper.step(micro_batches, 1).updated
        stored.append(sum(sizes))
    assert stored[1] < 0.7 * stored[0]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_recomputing_changes_no_gradient(cli, recipe, precision):
    settings = [*FLAGS, f"trainer.precision={precision}"]
    plain = first_gradient(cli, recipe, *settings)
    assert relative_error(first_gradient(cli, recipe, *settings, RECOMPUTE), plain) < 1e-6


def test_compiling_changes_no_gradient(recipe, tones, graphs):
    # Compiled dropout draws other numbers.
    settings = [*FLAGS[1:], *(["model.dropout=0"] if recipe == "asr_ctc" else [])]
    found = []
    for more in ([], [COMPILE, RECOMPUTE]):
        built, model, micro_batches = build(recipe, tones, *settings, *more)
        assert stepper_for(built, model).step(micro_batches, 1).updated
        found.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert graphs
    assert relative_error(*found) < 1e-4


def test_compiled_blocks_take_new_lengths_without_recompiling(cli, graphs):
    run = cli.train("asr_ctc", COMPILE, "trainer.log_every=1", steps=12)
    assert len({row["train/loss"] for row in run.metrics}) == 12
    assert len(graphs) <= 2  # for the first shape, and for any


@pytest.mark.parametrize(
    "cure",
    ["fp32_modules=[blocks.*.attention]", "fp32_modules=[blocks.*]", "attention_backend=math"],
)
def test_a_cure_in_every_block_is_compiled_once(tones, graphs, cure):
    settings = [
        COMPILE,
        "trainer.precision=bf16",
        "model.depth=4",
        "model.stem_channels=0",
        f"stability.{cure}",
    ]
    built, model, micro_batches = build("dit", tones, *settings)
    assert stepper_for(built, model).step(micro_batches, 1).updated
    assert len(graphs) <= 2  # the first block's stream comes in half precision


def test_the_dits_methods_give_the_same_gradient_when_compiled(cli, graphs, tiny_dino):
    methods = dit_methods(tiny_dino)
    found = [first_gradient(cli, "dit", *methods, *more) for more in ([COMPILE, RECOMPUTE], [])]
    assert graphs and relative_error(*found) < 1e-4


def test_a_compiled_model_is_healed_and_the_hosts_compiled_code_is_kept(cli, graphs):
    hosts = torch.compile(lambda x: x.sin())
    hosts(torch.ones(2))
    dies = ["trainer.precision=fp16", "stability=none", *hook("LargeGates"), COMPILE, RECOMPUTE]
    dies += ["model.depth=1", "optim=adamw", "data.valid_share=0.005"]
    run = cli.train("dit", *dies, "stability.heal=true", "stability.inf_check=warn", steps=2)
    compiled = len(graphs)
    hosts(torch.ones(2))
    assert len(graphs) == compiled > 1
    assert run.summary["skipped_steps"] == 0
    cure = ["stability.fp32_residual=true", "stability.fp32_modulation=true"]
    assert run.summary["healed"] == [{"step": 1, "cure": cure}]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_real_compiler_on_a_gpu(cli, recipe, precision):
    settings = ["trainer.device=cuda", f"trainer.precision={precision}", *FLAGS[1:]]
    plain = cli.train(recipe, *settings, steps=20).summary["metrics"]["valid/loss"]
    compiled = cli.train(recipe, *settings, COMPILE, RECOMPUTE, steps=20)
    assert compiled.summary["metrics"]["valid/loss"] == pytest.approx(plain, rel=0.2)


@pytest.mark.gpu
def test_tf32_rounds_the_matmuls_of_an_fp32_run(cli):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    exact, rounded = (
        first_gradient(cli, "dit", "trainer.device=cuda", f"trainer.tf32={is_on}")
        for is_on in (False, True)
    )
    assert 1e-5 < relative_error(rounded, exact) < 1e-2
