"""A pipeline's files. Each component is fetched and loaded only when it is needed."""

import inspect
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from steadytrain import InputError
from steadytrain.errors import import_extra
from steadytrain.pretrained import check_unused, fingerprint, import_quietly, loading
from steadytrain_recipes.text_to_image.families import FAMILIES
from steadytrain_recipes.text_to_image.family import Family

KEY = "model.pretrained"
_INDEXES = ("model_index.json", "modular_model_index.json")
_FILES = ("*.json", "*.safetensors", "*.model", "*.txt", "*.jinja")
_VARIANTS = ("*.fp16.*", "*.bf16.*", "*.fp16-*", "*.bf16-*")
_LIBRARIES = ("diffusers", "transformers")


class PipelineFiles:
    def __init__(self, name: str, family: Family | None) -> None:
        self.name = name
        for library in (*_LIBRARIES, "peft"):
            import_extra(library, "diffusers", "recipe=text_to_image")
        self._index = self._read_index()
        self.kind = kind = str(self._index.get("_class_name"))
        if family is None and kind not in FAMILIES:
            raise InputError(
                f"{name} is a {kind}, which this recipe does not know. It trains "
                f"{', '.join(FAMILIES)}. For another, write a Family and set model.family._target_."
            )
        self.family = family or FAMILIES[kind]()
        self._components = {
            key: entry
            for key, entry in self._index.items()
            if isinstance(entry, list) and len(entry) > 1 and entry[1] and not key.startswith("_")
        }
        for lacking in {"transformer", "vae", "scheduler"} - self._components.keys():
            raise InputError(f"{name} has no {lacking}. Set {KEY} to a whole pipeline.")
        self.tokenizers = [key for key in self._components if "tokenizer" in key]
        self.text_models = [key for key in self._components if key.startswith("text_")]
        self._folders: dict[str, Path] = {}

    @cached_property
    def text_fingerprint(self) -> str:
        return self.fingerprint(*self.tokenizers, *self.text_models)

    def fingerprint(self, *components: str) -> str:
        with self._loading():
            return " ".join(fingerprint(self.folder(name)) for name in sorted(components))

    def folder(self, component: str) -> Path:
        if component not in self._folders:
            # A modular pipeline's index may say that a component is elsewhere.
            place = next((part for part in self._components[component] if type(part) is dict), {})
            name = place.get("pretrained_model_name_or_path") or place.get("repo") or self.name
            subfolder = place.get("subfolder", component) or ""
            if (Path(self.name) / component).is_dir():
                name, subfolder = self.name, component
            patterns = [f"{subfolder}/{file}".lstrip("/") for file in _FILES]
            folder = _fetch(name, patterns, place.get("revision")) / subfolder
            if not folder.is_dir():
                raise InputError(
                    f"{name} has no folder {subfolder}. Set {KEY} to a whole pipeline."
                )
            self._folders[component] = folder
        return self._folders[component]

    def load(self, component: str) -> Any:
        """A tokenizer or the scheduler."""
        with self._loading():
            return self._class(*self._components[component][:2]).from_pretrained(
                self.folder(component)
            )

    def load_model(self, component: str, dtype: Any) -> Any:
        library, name = self._components[component][:2]
        options = {"dtype" if library == "transformers" else "torch_dtype": dtype}
        if library == "diffusers" and dtype == "auto":
            options = {}
        with self._loading():
            model, found = self._class(library, name).from_pretrained(
                self.folder(component), use_safetensors=True, output_loading_info=True, **options
            )
        if missing := found["missing_keys"]:
            raise InputError(
                f"The {component} of {self.name} lacks weights such as {min(missing)}. Fix {KEY}."
            )
        check_unused(found["unexpected_keys"], model, f"The {component} of {self.name}", KEY)
        return model

    def assemble(self, components: Mapping[str, Any], for_sampling: bool = False) -> Any:
        """The stock pipeline, with these components and no others."""
        with self._loading():
            kind = self._class("diffusers", self.kind)
            if hasattr(kind, "default_blocks_name"):  # it is modular
                pipeline = kind()
                if for_sampling:
                    pipeline = kind(self.family.sampling_blocks(pipeline.blocks))
                pipeline.update_components(**components)
            else:
                settings = {k: v for k, v in self._index.items() if not isinstance(v, list)}
                names = list(inspect.signature(kind).parameters)
                pipeline = kind(
                    **{name: components.get(name, settings.get(name)) for name in names}
                )
            pipeline.set_progress_bar_config(disable=True)
        return pipeline

    @contextmanager
    def _loading(self) -> Iterator[None]:
        with loading(KEY, self.name), warnings.catch_warnings(action="ignore"):
            yield

    def _class(self, library: str, name: str) -> Any:
        """Only the libraries' own, so that no code that came with the pipeline runs."""
        if library not in _LIBRARIES or not hasattr(import_quietly(library, KEY), name):
            raise InputError(
                f"{self.name} needs {library}.{name}, which is not in this version of "
                f"{' or '.join(_LIBRARIES)}. Upgrade them, or fix {KEY}."
            )
        return getattr(import_quietly(library, KEY), name)

    def _read_index(self) -> dict[str, Any]:
        if Path(self.name).is_file():
            raise InputError(
                f"{self.name} is one file. Set {KEY} to a pipeline in diffusers' layout: a folder "
                f"with {_INDEXES[0]}, or its hub name."
            )
        folder = _fetch(self.name, list(_INDEXES))
        for file in filter(Path.is_file, (folder / index for index in _INDEXES)):
            with self._loading():
                return dict(json.loads(file.read_bytes()))
        raise InputError(f"{self.name} has no {_INDEXES[0]}. Set {KEY} to a diffusers pipeline.")


def _fetch(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    with loading(KEY, name):
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=list(_VARIANTS)
            )
        )
