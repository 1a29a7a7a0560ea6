"""Write an export, and keep it only if it gives the model's own results."""

import copy
import json
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from torch import Tensor, nn

from steadytrain._util.files import write_json
from steadytrain._util.outputs import Outputs, paths_in
from steadytrain._util.tensors import tensors_in
from steadytrain.batching.splits import assets_for_export
from steadytrain.errors import InputError
from steadytrain.inference.export_folder import BESIDE_OTHER_FORMATS, CONFIG_FILE, Destination
from steadytrain.inference.onnx import write_onnx
from steadytrain.inference.stored_model import StoredModel, input_paths
from steadytrain.inference.trained_model import TrainedModel
from steadytrain.pretrained.export_checks import TOLERANCE, relative_error
from steadytrain.recipe import Recipe, Signature
from steadytrain.stability.precision import Precision, inference, widen
from steadytrain.store.weights import (
    METADATA_KEY,
    ONNX_FILE,
    WEIGHTS_FILE,
    Weights,
    refuse_other_base,
    stored_state,
)

log = logging.getLogger(__name__)

Format = Literal["safetensors", "onnx"]

_MATMULS = (nn.Linear, nn.Conv1d, nn.Conv2d)


def export(trained: TrainedModel, out: Path, file_format: Format, force: bool = False) -> float:
    """In the precision of the model's config. Returns the largest error that the check found."""
    recipe, precision = trained.recipe, trained.config.trainer.chosen_precision
    signature = recipe.signature()
    if signature is None and (file_format, precision) != ("safetensors", "fp32"):
        others = "".join(f" and --format {name}" for name in recipe.export_formats)
        raise InputError(
            f"The recipe has no signature method, so it exports only fp32 safetensors{others}."
        )
    if trained.path.suffix == ".onnx":
        raise InputError(f"{trained.path} is an export already. Export from the run.")
    outputs = Outputs(trained.input_paths(), force)
    with Destination(out, trained.path, trained.origin, outputs).draft() as draft:
        file = write_model(trained, signature, draft, file_format)
        recipe.export_files(draft)
        error = _check(trained, TrainedModel(file, ["trainer.device=cpu"]), signature)
    for other in {out / WEIGHTS_FILE, out / ONNX_FILE} - {out / file.name}:
        if other.exists():
            log.warning("%s is from an earlier export, and was not changed.", other)
    return error


def export_as(
    stored: StoredModel, recipe: Recipe[Any], out: Path, file_format: str, force: bool = False
) -> list[Path]:
    """In one of the recipe's own formats, with no model built. Returns the files."""
    if stored.graph or stored.is_pretrained:
        raise InputError(f"{stored.path} is an export already. Export from the run.")
    for name, tensor in stored.weights.tensors.items():
        if not widen(tensor).isfinite().all():
            raise InputError(f"{name} holds NaN or infinity. Export an earlier checkpoint.")
    if recipe.export_reads_base:
        refuse_other_base(stored.weights.base, recipe.frozen_base())
    outputs = Outputs(input_paths(stored.path, stored.folder, recipe.config), force)
    destination = Destination(out, stored.path, stored.origin, outputs, BESIDE_OTHER_FORMATS)
    with destination.draft() as draft:
        recipe.export_as(file_format, stored.weights.tensors, draft)
        files = [out / part.relative_to(draft) for part in draft.glob("**/*") if part.is_file()]
        write_json({"recipe": recipe.config.recipe.name}, draft / BESIDE_OTHER_FORMATS)
    return sorted(files)


def write_model(
    trained: TrainedModel, signature: Signature | None, folder: Path, file_format: Format
) -> Path:
    model, precision = trained.model, trained.config.trainer.chosen_precision
    if signature and precision == "fp16":
        model = _halved(trained, signature.examples[0])
    config, assets = exported_config_and_assets(trained.recipe)
    weights = Weights(stored_state(model), config, assets, trained.recipe.frozen_base())
    write_json(json.loads(weights.header()), folder / CONFIG_FILE)
    if signature is None or file_format == "safetensors":
        weights.save(folder)
        return folder / WEIGHTS_FILE
    metadata = {METADATA_KEY: weights.header()}
    write_onnx(model, signature, precision, metadata, folder / ONNX_FILE)
    return folder / ONNX_FILE


def _halved(trained: TrainedModel, example: dict[str, Tensor]) -> nn.Module:
    """A copy with fp16 weights where autocast would round them anyway, and nowhere else."""
    model = copy.deepcopy(trained.model)
    dtypes: dict[nn.Parameter, set[torch.dtype]] = {}

    def note(module: nn.Module, inputs: Any, output: Tensor) -> None:
        for parameter in module.parameters(recurse=False):
            dtypes.setdefault(parameter, set()).add(output.dtype)

    matmuls = (module for module in model.modules() if isinstance(module, _MATMULS))
    handles = [module.register_forward_hook(note) for module in matmuls]
    _outputs(model, example, "fp16")
    for handle in handles:
        handle.remove()
    for parameter, seen in dtypes.items():
        if seen == {torch.float16}:
            parameter.data = parameter.data.half()
    for module in model.modules():
        if isinstance(module, nn.LayerNorm | nn.GroupNorm):
            vars(module)["forward"] = partial(_in_fp32, module.forward)
    return model


def _in_fp32(norm: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """torch's own norms widen inside their kernels, which a graph has to spell out."""
    return norm(x.float()).to(x.dtype)


def _check(trained: TrainedModel, exported: TrainedModel, signature: Signature | None) -> float:
    precision, worst = trained.config.trainer.chosen_precision, 0.0
    # A CPU runtime widens fp16 by itself, so PyTorch has to show what true fp16 would do.
    candidates = {"PyTorch in fp16": trained.model} if precision == "fp16" else {}
    for example in signature.examples if signature else ():
        expected = _outputs(trained.model, example, "fp32")
        for name, model in (candidates | {"the export": exported.model}).items():
            try:
                error = max(map(relative_error, _outputs(model, example, precision), expected))
            except Exception as failure:  # ONNX Runtime's errors share no other base
                raise _mismatch(f"{name} fails ({failure})", example, precision) from None
            if error > TOLERANCE[precision]:
                how = f"{name} is off by {error:.2%}, over {TOLERANCE[precision]:.1%}"
                raise _mismatch(how, example, precision)
            worst = max(worst, error)
    return worst


def _outputs(model: nn.Module, example: dict[str, Tensor], precision: Precision) -> list[Tensor]:
    with inference(torch.device("cpu"), precision):
        return list(tensors_in(model(*example.values())))


def _mismatch(how: str, example: dict[str, Tensor], precision: Precision) -> InputError:
    shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in example.items())
    advice = "Use --format safetensors."
    if precision == "fp16":
        advice = "Add stability=default or stability.fp32_modules=[...], or export in fp32."
    return InputError(
        f"Nothing was exported. Compared with the fp32 model at {shapes}, {how}. {advice}"
    )


def exported_config_and_assets(recipe: Recipe[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    config, values = recipe.config, recipe.config.to_values()
    with_paths = [f"data.{k}" for k, v in config.data.model_dump().items() if any(paths_in(v))]
    private = [key for key in with_paths if key not in config.fixed_by_weights]
    for key in (*config.not_exported, *private):
        _reset(values, config, key)
    assets = assets_for_export(copy.deepcopy(recipe.assets), keeps_data=not private)
    recipe.prepare_export(values, assets)
    return values, assets


def _reset(values: dict[str, Any], section: BaseModel, key: str) -> None:
    name, _, rest = key.partition(".")
    if rest:
        _reset(values[name], getattr(section, name), rest)
    elif not (field := type(section).model_fields[name]).is_required():
        values[name] = to_jsonable_python(field.get_default(call_default_factory=True))
    else:
        values[name] = ["/"] if isinstance(values[name], list) else "/"
