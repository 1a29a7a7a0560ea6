"""How Hydra reads our config files and the user's. This builds on internals of Hydra 1.3."""

import io
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import GroupDefault
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from steadytrain._util.text import whole_text
from steadytrain.config.groups import SHIPPED_CONF, WHOLE_RUN_GROUPS

HYDRA_DEFAULTS: dict[str, Any] = yaml.safe_load((SHIPPED_CONF / "hydra_defaults.yaml").read_bytes())
_LOGGING_GROUPS = ("hydra_logging", "job_logging")


class Repository(ConfigRepository):
    """Hydra's own, with our defaults for Hydra's settings, and our reader of YAML files."""

    def __init__(self, search_path: ConfigSearchPath, chosen: Collection[str]) -> None:
        self._chosen = chosen
        super().__init__(search_path)

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources = [
            _YamlFolder(source, self._chosen) if source.scheme() == "file" else source
            for source in self.sources
        ]

    def load_config(self, config_path: str) -> ConfigResult | None:
        loaded = super().load_config(config_path)
        if loaded and config_path in HYDRA_DEFAULTS:
            loaded.config = OmegaConf.merge(loaded.config, HYDRA_DEFAULTS[config_path])
        if loaded and config_path == "hydra/config":
            for default in loaded.defaults_list or ():
                if isinstance(default, GroupDefault) and default.group in _LOGGING_GROUPS:
                    default.value = "none"  # Hydra's handlers would replace ours
        return loaded


class _YamlFolder(FileConfigSource):
    """Hydra reads only plain UTF-8, and misses a file's header after a byte-order mark or `---`."""

    def __init__(self, source: ConfigSource, chosen: Collection[str]) -> None:
        super().__init__(source.provider, source.full_path())
        self._chosen = chosen

    def load_config(self, config_path: str) -> ConfigResult:
        name = Path(self._normalize_file_name(config_path))
        text = io.StringIO(whole_text(self.path / name))
        text.name = str(self.path / name)  # for YAML's messages
        header = self._get_header_dict(text.getvalue())
        if not header["package"] and self._sets_whole_config(name):
            header["package"] = "_global_"
        return ConfigResult(self.provider, self.full_path(), OmegaConf.load(text), header)

    def _sets_whole_config(self, name: Path) -> bool:
        """A subfolder of `experiment` may be a group of its own, unless its file was chosen."""
        is_option = str(name.parent) in WHOLE_RUN_GROUPS or name.as_posix() in self._chosen
        return is_option or name.parts[0] == "recipe"
