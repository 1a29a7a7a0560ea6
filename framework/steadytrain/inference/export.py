"""Write an export, and keep it only if it gives the model's own results."""

import copy
import hashlib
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

from steadytrain._util.outputs import OutputFolder, Outputs, file_hash, paths_in
from steadytrain._util.tensors import tensors_in
from steadytrain.batching.splits import assets_for_export
from steadytrain.errors import InputError, suggest
from steadytrain.inference.onnx import write_onnx
from steadytrain.inference.stored_model import StoredModel
from steadytrain.inference.trained_model import TrainedModel
from steadytrain.pretrained.export_checks import TOLERANCE, relative_error
from steadytrain.recipe import Recipe
from steadytrain.recipe_extras import Signature
from steadytrain.schema import Config
from steadytrain.stability.precision import Precision, inference, widen
from steadytrain.store.model_state import refuse_other_base, stored_state
from steadytrain.store.run_folder import RunFolder
from steadytrain.store.weights import METADATA_KEY, ONNX_FILE, WEIGHTS_FILE, Weights

log = logging.getLogger(__name__)

Format = Literal["safetensors", "onnx"]

CONFIG_FILE = "config.json"
BESIDE_OTHER_FORMATS = "steadytrain.json"
"""The listing in another program's format, where config.json is that program's."""
_MATMULS = (nn.Linear, nn.Conv1d, nn.Conv2d)


def export(trained: TrainedModel, out: Path, file_format: Format, force: bool = False) -> float:
    """In the precision of the model's config. Returns the largest error that the check found."""
    recipe, precision = trained.recipe, trained.config.trainer.chosen_precision
    signatures = signatures_of(trained)
    if not signatures and (file_format, precision) != ("safetensors", "fp32"):
        others = "".join(f" and --format {name}" for name in recipe.export_formats)
        raise InputError(
            f"The recipe has no signature method, so it exports only fp32 safetensors{others}."
        )
    if trained.stored.is_onnx:
        raise InputError(f"{trained.path} is an export already. Export from the run.")
    folder, listed = _destination(out, trained.stored, trained.config, force, CONFIG_FILE)
    with folder.draft(listed) as draft:
        file, header = write_model(trained, draft, file_format)
        recipe.export_files(draft)
        error = _check(trained, TrainedModel(file, ["trainer.device=cpu"]), signatures)
        listed |= header
    for other in {out / WEIGHTS_FILE, out / ONNX_FILE} - {out / file.name}:
        if other.exists():
            log.warning("%s is from an earlier export, and was not changed.", other)
    return error


def export_as(
    stored: StoredModel, recipe: Recipe[Any], out: Path, file_format: str, force: bool = False
) -> list[Path]:
    """In one of the recipe's own formats, with no model built. Returns the files."""
    if stored.is_onnx or stored.is_pretrained:
        raise InputError(f"{stored.path} is an export already. Export from the run.")
    for name, tensor in stored.weights.tensors.items():
        if not widen(tensor).isfinite().all():
            raise InputError(f"{name} holds NaN or infinity. Export an earlier checkpoint.")
    if recipe.export_reads_base:
        refuse_other_base(stored.weights.base, recipe.frozen_base())
    folder, listed = _destination(out, stored, recipe.config, force, BESIDE_OTHER_FORMATS)
    with folder.draft(listed | {"recipe": recipe.config.recipe.name}) as draft:
        recipe.export_as(file_format, stored.weights.tensors, draft)
        return sorted(
            out / part.relative_to(draft) for part in draft.glob("**/*") if part.is_file()
        )


def signatures_of(trained: TrainedModel) -> dict[str, Signature]:
    """By submodule. The whole model's name is empty."""
    found = trained.recipe.signature() or {}
    signatures = {"": found} if isinstance(found, Signature) else found
    names = dict(trained.model.named_modules())
    for name in signatures.keys() - names.keys():
        advice = suggest(name, filter(None, names))
        raise InputError(f"The recipe's signature names '{name}', which is no submodule. {advice}")
    return signatures


def write_model(trained: TrainedModel, folder: Path, file_format: Format) -> tuple[Path, Any]:
    """Returns the file that loads the export, and its header."""
    model, precision = trained.model, trained.config.trainer.chosen_precision
    signatures = signatures_of(trained)
    if precision == "fp16":
        model = copy.deepcopy(model)
        for name, signature in signatures.items():
            _halve(model.get_submodule(name), signature.examples[0])
    graphs = signatures if file_format == "onnx" else {}
    inside = tuple(f"{name}." for name in graphs if name)
    tensors = {name: t for name, t in stored_state(model).items() if not name.startswith(inside)}
    header = *exported_config_and_assets(trained.recipe), trained.recipe.frozen_base()
    weights = Weights(tensors, *header, graphs=list(filter(None, graphs)))
    for name, signature in graphs.items():
        metadata = {} if name else {METADATA_KEY: json.dumps(weights.header())}
        file = folder / (f"{name}.onnx" if name else ONNX_FILE)
        write_onnx(model.get_submodule(name), signature, precision, metadata, file)
    if "" in graphs:
        return folder / ONNX_FILE, weights.header()
    weights.save(folder)
    return folder / WEIGHTS_FILE, weights.header()


def _destination(
    out: Path, stored: StoredModel, config: Config, force: bool, listing: str
) -> tuple[OutputFolder, dict[str, Any]]:
    """Also returns the marks by which a later export knows this model."""
    if out.suffix in (".onnx", ".safetensors") and not out.is_dir():
        option = f" --format {out.suffix[1:]}" * (listing == CONFIG_FILE)
        raise InputError(f"--out takes a folder. Write --out DIR{option}.")
    is_training_state = RunFolder(out).stored_config() or any(
        (out / f"{name}.safetensors").exists() for name in ("state", "step")
    )
    if is_training_state or out.resolve() == stored.path.parent.resolve():
        raise InputError(f"{out} holds a run or the model itself. Give --out another folder.")
    folder = OutputFolder(out, Outputs(stored.input_paths(config), force), listing)
    # A model that is read from the hub by its name has no file of its own.
    name_hash = hashlib.sha256(bytes(stored.path)).hexdigest()
    marks = {
        "origin": stored.origin,
        "weights": file_hash(stored.path) if stored.path.is_file() else name_hash,
    }
    is_same = any(folder.earlier.get(key) == mark for key, mark in marks.items())
    if folder.earlier and not (force or is_same):
        raise InputError(f"{out} holds another model. Give --out another folder, or --force.")
    return folder, marks


def _halve(model: nn.Module, example: dict[str, Tensor]) -> None:
    """Gives it fp16 weights where autocast would round them anyway, and nowhere else."""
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


def _in_fp32(norm: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """torch's own norms widen inside their kernels, which a graph has to spell out."""
    return norm(x.float()).to(x.dtype)


def _check(
    trained: TrainedModel, exported: TrainedModel, signatures: dict[str, Signature]
) -> float:
    precision, worst = trained.config.trainer.chosen_precision, 0.0
    # A CPU runtime widens fp16 by itself, so PyTorch has to show what true fp16 would do.
    candidates = {"PyTorch in fp16": trained.model} if precision == "fp16" else {}
    for part, example in ((p, e) for p, each in signatures.items() for e in each.examples):
        expected = _outputs(trained.model.get_submodule(part), example, "fp32")
        for name, model in (candidates | {"the export": exported.model}).items():
            try:
                found = _outputs(model.get_submodule(part), example, precision)
                error = max(map(relative_error, found, expected))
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
