"""Hydra's plugins that put our folders on its search path, and read them as users save them.

They act only inside `hydra_reading`. Installed as plugins, they would add groups such as `model`
to every Hydra application in the environment.
"""

import io
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import hydra
import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf

from steadytrain._util.text import whole_text
from steadytrain.config.groups import SHIPPED_CONF, WHOLE_RUN_GROUPS

_PLUGIN_DEFAULTS = yaml.safe_load((SHIPPED_CONF / "hydra_plugins.yaml").read_bytes())


class _Request(NamedTuple):
    folders: Sequence[Path] = ()
    primary: str = ""
    chosen: Collection[str] = ()


_request = ContextVar("request", default=_Request())  # noqa: B039 (it is a tuple)


@contextmanager
def hydra_reading(
    folders: Sequence[Path], primary: str, chosen: Collection[str]
) -> Iterator[ConfigLoader]:
    """`chosen` are the picked files that set the whole config. The caller's Hydra is restored."""
    for plugin in (_SearchPath, _Folder):
        Plugins.instance().register(plugin)
    state, version = GlobalHydra.instance(), VersionBase.instance()
    callers, state.hydra = (state.hydra, version.version_base), None
    token = _request.set(_Request(folders, primary, chosen))
    try:
        with warnings.catch_warnings(action="ignore"), _plugin_defaults():
            hydra.initialize_config_dir(str(SHIPPED_CONF), JobRuntime().get("name"), "1.3")
            yield state.config_loader()
    finally:
        _request.reset(token)
        state.hydra, version.version_base = callers


@contextmanager
def _plugin_defaults() -> Iterator[None]:
    store = ConfigStore.instance()
    with ExitStack() as restoring:
        for name, values in _PLUGIN_DEFAULTS.items():
            if store.get_type(f"{name}.yaml") == ObjectType.CONFIG:  # the plugin is installed
                own, (group, _, option) = store.load(f"{name}.yaml"), name.rpartition("/")
                put = partial(store.store, option, group=group, provider=own.provider)
                restoring.callback(put, own.node)
                put(OmegaConf.merge(own.node, values))
        yield


class _SearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in _request.get().folders:
            path = f"{_Folder.scheme()}://{folder.absolute()}"
            search_path.prepend("steadytrain", path, SearchPathQuery("main"))


class _Folder(ConfigSource):
    """Hydra reads only plain UTF-8, and misses a file's header after a byte-order mark or `---`."""

    @staticmethod
    def scheme() -> str:
        return "steadytrain"

    def load_config(self, config_path: str) -> ConfigResult:
        request, name = _request.get(), Path(self._normalize_file_name(config_path))
        text = io.StringIO(whole_text(self.path / name))
        text.name = str(self.path / name)  # for YAML's messages
        header, config = self._get_header_dict(text.getvalue()), OmegaConf.load(text)
        # A subfolder of `experiment` may be a group of its own, unless its file was chosen.
        is_option = str(name.parent) in WHOLE_RUN_GROUPS or name.as_posix() in request.chosen
        if not header["package"] and (is_option or name.parts[0] == "recipe"):
            header["package"] = "_global_"
        if name.as_posix() == request.primary and isinstance(config, DictConfig):
            listed = unresolved(config).get("defaults") or ["_self_"]
            config.defaults = ["/hydra_defaults@_global_", *listed]
        return ConfigResult(self.provider, self.full_path(), config, header)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return Path(self.path, self._normalize_file_name(config_path)).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> Any:
        names: Any = []
        for file in sorted(Path(self.path, config_path).iterdir()):
            self._list_add_result(names, f"{config_path}/{file.name}", file.name, results_filter)
        return names


def unresolved(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config))
