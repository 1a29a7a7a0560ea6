"""steadytrain.load, and steadytrain export."""

import json

import numpy as np
import onnx
import onnx.reference
import pytest
import torch
from safetensors.torch import load_file

import steadytrain
from helpers import relative_error, tone_words
from steadytrain.inference import export as exporting
from steadytrain.store.weights import Weights

FP16, FP32 = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


def test_speech_from_python(tone_runs):
    model = steadytrain.load(str(tone_runs()))
    assert model.transcribe(tone_words("re do", 8000), 8000) == "re do"
    assert not model.model.training
    for call, message in [
        (lambda: model.transcribe(np.zeros(800)), "sample_rate"),
        (lambda: model.transcribe(np.zeros((2, 800)), 8000), "one channel"),
        (model.sample, "does not sample"),
    ]:
        with pytest.raises(steadytrain.InputError, match=message):
            call()


def test_images_from_python(cli):
    model = steadytrain.load(cli.train("dit", steps=20).dir)
    every = model.sample(2)
    assert list(every) == list("0123456789") and every["3"][1].size == (8, 8)
    assert model.sample(2, ["3"], guidance=5)["3"] != every["3"]
    assert model.config.sampling.guidance == 1.3  # what the recipe chooses for the digits
    for _ in model.each_sample():
        assert torch.is_grad_enabled()
    with pytest.raises(steadytrain.InputError, match="guidance"):
        model.sample(guidence=2)


@pytest.mark.parametrize(
    ("kind", "precision"), [("safetensors", "fp32"), ("safetensors", "fp16"), ("onnx", "fp32")]
)
def test_speech_exports_transcribe(cli, tone_runs, tones, tmp_path, kind, precision):
    done = cli("export", tone_runs(), "--out", "a/b", "--format", kind, "--precision", precision)
    assert done.status == 0, done.err
    out = (tmp_path / "a/b").rename(tmp_path / "moved")
    assert {file.name for file in out.iterdir()} == {f"model.{kind}", "config.json", "tokens.json"}
    assert json.loads((out / "tokens.json").read_text()) == ["", " do", " fa", " mi", " re"]
    assert steadytrain.load(out).transcribe(tone_words("fa re mi"), 16_000) == "fa re mi"
    assert json.loads(cli("eval", out, tones, "--json").out)["test/wer"] < 0.1


def test_an_fp16_dit_keeps_its_residual_modulation_and_norms_in_fp32(cli, tmp_path):
    run = cli.train("dit", "model.depth=1", steps=30)
    for kind in ("safetensors", "onnx"):
        assert (
            cli("export", run.dir, "--out", "out", "--format", kind, "--precision", "fp16").status
            == 0
        )
    for name, tensor in load_file("out/model.safetensors").items():
        is_half = name.startswith(("embed", "output.project", "stem.first", "stem.last"))
        is_half |= any(part in name for part in (".attention.", ".mlp.", ".branch."))
        assert tensor.dtype == (torch.float16 if is_half else torch.float32), name

    graph = TypedGraph("out/model.onnx")
    assert graph.types_that_use("modulation.project") == graph.types_that_use("timestep") == {FP32}
    assert graph.types_that_use("attention.out") == graph.types_that_use("mlp.out") == {FP16}
    first, *norms = graph.nodes("LayerNormalization")
    assert len(norms) == 2 and graph.types_of([first, *norms]) == {FP32}
    stream = [graph.makers[norm.input[0]] for norm in norms]
    assert {node.op_type for node in stream} == {"Add"} and graph.types_of(stream) == {FP32}
    ours, exported = (
        steadytrain.load(path).sample()["4"][0] for path in (run.dir, "out/model.onnx")
    )
    assert np.abs(np.int16(ours) - exported).max() <= 3


class TypedGraph:
    def __init__(self, path):
        self.graph = graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
        self.types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
        self.makers = {name: node for node in graph.node for name in node.output}

    def nodes(self, operation):
        return [node for node in self.graph.node if node.op_type == operation]

    def types_of(self, nodes):
        return {self.types[node.output[0]] for node in nodes}

    def types_that_use(self, module):
        return self.types_of(n for n in self.graph.node if any(module in i for i in n.input))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_fp16_graph_is_right_with_fp32_norm_and_wrong_without(cli, tmp_path):
    """In ONNX's reference evaluator, because ONNX Runtime widens fp16 on a CPU."""
    run = cli.train("asr_ctc", "model.depth=1", "features.mels=24", steps=20)
    weights = Weights.load(run.dir / "model.safetensors")
    for name, tensor in weights.tensors.items():
        if "depthwise" in name:  # the norm undoes this, but its squares pass fp16's limit
            tensor *= 2000
        elif name.endswith("convolution.out.weight"):  # it has hardly left zero
            tensor.normal_(0, 0.2)
    weights.save(tmp_path)
    errors = {}
    for flag in (True, False):
        settings = ["trainer.device=cpu", "trainer.precision=fp16", f"stability.fp32_norm={flag}"]
        model = steadytrain.load(tmp_path, *settings)
        (out := tmp_path / str(flag)).mkdir()
        file = str(exporting.write_model(model, out, "onnx")[0])
        graph = TypedGraph(file)
        plus_epsilon = [graph.makers[root.input[0]] for root in graph.nodes("Sqrt")]
        plus_epsilon = [node for node in plus_epsilon if node.op_type == "Add"]
        assert graph.types_of(plus_epsilon + graph.nodes("ReduceMean")) == {FP32 if flag else FP16}
        evaluator, errors[flag] = onnx.reference.ReferenceEvaluator(file), []
        for text in ("do", "re mi", "fa do mi re"):
            audio = torch.tensor(tone_words(text)).float()[None]
            inputs = {"audio": audio, "samples": torch.tensor([audio.shape[1]])}
            logits, _ = evaluator.run(None, {name: t.numpy() for name, t in inputs.items()})
            errors[flag].append(
                relative_error(torch.tensor(logits), model.model(**inputs)[0].detach())
            )
    assert max(errors[True]) < 0.01
    assert not any(error < 0.05 for error in errors[False]), errors

    refused = cli(
        "export",
        "model.safetensors",
        "stability.fp32_norm=false",
        "--out",
        "out",
        "--precision",
        "fp16",
    )
    assert refused.status == 2 and "Nothing was exported" in refused.err
    assert not (tmp_path / "out").exists()


def test_a_graph_that_holds_only_at_the_traced_shape_fails(cli, monkeypatch, tmp_path):
    run = cli.train("dit", "model.depth=1", steps=10)
    model_type = type(steadytrain.load(run.dir).model)
    forward = model_type.forward

    def keyed_to_the_trace(model, noised, *rest):
        return forward(model, noised, *rest) / (2 if torch.compiler.is_exporting() else len(noised))

    monkeypatch.setattr(model_type, "forward", keyed_to_the_trace)
    done = cli("export", run.dir, "--out", "out", "--format", "onnx")
    assert done.status == 2 and "labels [1], the export is off by 50" in done.err
    assert not (tmp_path / "out").exists()


def test_an_export_overwrites_only_an_export(cli, tmp_path):
    run = cli.train("dit")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/config.json").write_text("{}")
    for out in (run.dir, run.dir / "checkpoints/last", "theirs"):
        assert cli("export", run.dir, "--out", out).status == 2
    assert [cli("export", run.dir, "--out", "out").status for _ in range(2)] == [0, 0]
    assert "another model" in cli("export", cli.train("asr_ctc").dir, "--out", "out").err
