"""Trace a model to ONNX with the casts of autocast and the flags, and run such a file."""

import logging
import textwrap
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain._util.tensors import map_tensors
from steadytrain.errors import InputError, import_extra, shortened, warnings_hidden
from steadytrain.recipe_extras import Signature
from steadytrain.stability.precision import Precision, autocast, widen

OPSET = 18


def write_onnx(
    model: nn.Module,
    signature: Signature,
    precision: Precision,
    metadata: Mapping[str, str],
    path: Path,
) -> None:
    """Inputs and outputs are fp32 in any precision."""
    import_extra("onnxscript", "onnx", "--format onnx")
    example = signature.examples[0]
    try:
        with (
            warnings_hidden(logging.ERROR),  # the exporter logs each pass and missing library
            warnings.catch_warnings(action="ignore"),
            torch.no_grad(),
        ):
            program = torch.onnx.export(
                _UnderAutocast(model, precision).eval(),
                tuple(example.values()),
                input_names=list(example),
                output_names=signature.outputs,
                dynamic_shapes=(tuple(signature.dynamic.get(name) for name in example),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = textwrap.shorten(str(error.__cause__ or error), 300)
        raise InputError(
            f"torch cannot write this model as ONNX: {reason} Use --format safetensors."
        ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold this machine's paths
    program.model.metadata_props.update(metadata)
    program.save(path)


class _UnderAutocast(nn.Module):
    def __init__(self, model: nn.Module, precision: Precision) -> None:
        super().__init__()
        self.model, self.precision = model, precision

    def forward(self, *inputs: Tensor) -> Any:
        with autocast(inputs[0].device, self.precision):
            outputs = self.model(*inputs)
        return map_tensors(widen, outputs)


class OnnxModel(nn.Module):
    """Runs in ONNX Runtime, on the CPU."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, runtime = path, import_extra("onnxruntime", "onnx", "An ONNX model")
        options = runtime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            self._session = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no other base
            raise InputError(f"ONNX Runtime cannot load {path}: {error}") from None
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.anchor = nn.Parameter(torch.empty(0))  # recipes read the device from a parameter

    def forward(self, *args: Tensor | None, **kwargs: Tensor) -> Tensor | tuple[Tensor, ...]:
        names = (argument.name for argument in self._session.get_inputs())
        given = dict(zip(names, args, strict=False)) | kwargs
        arrays = {name: t.cpu().numpy() for name, t in given.items() if t is not None}
        try:
            outputs = tuple(map(torch.from_numpy, self._session.run(None, arrays)))
        except Exception as error:
            raise InputError(
                f"{self._path} cannot take these arguments ({shortened(error)}). The examples in "
                "the recipe's signature need the dtypes and dimensions that the recipe calls with."
            ) from None
        return outputs if len(outputs) > 1 else outputs[0]
