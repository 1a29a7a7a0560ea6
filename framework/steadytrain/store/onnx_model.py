"""An ONNX file, called like the model that it was made from."""

from pathlib import Path

import torch
from torch import Tensor, nn

from steadytrain.errors import InputError, import_extra


class OnnxModel(nn.Module):
    """Runs in ONNX Runtime, on the CPU."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        runtime = import_extra("onnxruntime", "onnx", "An ONNX model")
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
        outputs = tuple(map(torch.from_numpy, self._session.run(None, arrays)))
        return outputs if len(outputs) > 1 else outputs[0]
