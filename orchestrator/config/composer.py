"""Hydra's composition, without disturbing a Hydra app that is calling us.

Every use of `hydra._internal` is in this file.
"""

import argparse
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from orchestrator.config.files import UserFiles
from orchestrator.config.schema import BUILT_IN, Config
from orchestrator.core.errors import ConfigError, suggest

PRIMARY = "orchestrator"


class Composer:
    def __init__(self, folders: Sequence[str | Path], name: str) -> None:
        SourcesRegistry.instance().register(UserFiles)
        self._state: dict[type, Any] = {}
        self._options: dict[str, list[str]] = {}
        self._is_active = False
        # The flags that make this composer.
        self.flags = [
            f"{flag}={folder}"
            for flag, folder in zip(("--config-dir", "--config-path"), folders, strict=False)
        ]
        if name != PRIMARY:
            self.flags.append(f"--config-name={name}")
        search_path = create_config_search_path(str(BUILT_IN))
        for folder in folders:
            if not Path(folder).is_dir():
                raise ConfigError(f"the config folder '{folder}' does not exist")
            # Hydra would append it, and a built-in of the same name would silently win.
            search_path.prepend("command-line", f"{UserFiles.scheme()}://{Path(folder).resolve()}")
        self.name = name
        with self.active():
            self.hydra = Hydra(task_name=PRIMARY, config_loader=ConfigLoaderImpl(search_path))
        self._parser = OverridesParser.create(config_loader=self.hydra.config_loader)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Lends this composer Hydra's process-wide state, and then gives the caller's back."""
        if self._is_active:
            yield
            return
        callers, self._is_active = _exchange(self._state), True
        try:
            version.setbase("1.3")
            yield
        finally:
            self._state, self._is_active = _exchange(callers), False

    def parse(self, line: str) -> Override:
        try:
            return self._parser.parse_overrides([line])[0]
        except HydraException as error:
            cause = str(error).splitlines()[0]
            raise ConfigError(
                f"cannot read the override '{line}': {cause}. Write KEY=VALUE, and quote "
                "special characters inside the value: \"key='a (b)'\""
            ) from None

    def options(self, group: str) -> list[str]:
        """A config group's options; none if `group` is an ordinary key."""
        if group not in self._options:
            self._options[group] = self.hydra.config_loader.get_group_options(group)
        return self._options[group]

    def option_with(self, key: str) -> str | None:
        """An option of a group that has this key of the group's."""
        group, _, name = key.partition(".")
        for option in self.options(group):
            if name in self.compose([f"{group}={option}"]).get(group, ()):
                return option
        return None

    def groups(self) -> list[str]:
        return [name for name in self.hydra.config_loader.list_groups("") if name != "hydra"]

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")
                config = self.hydra.config_loader.load_configuration(
                    self.name, list(overrides), RunMode.RUN
                )
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            raise ConfigError(_explain(error)) from None
        if missing := [item.name for item in fields(Config) if item.name not in config.keys()]:  # noqa: SIM118
            raise ConfigError(
                f"the config '{self.name}' has no '{missing[0]}'; "
                f"begin it with `defaults: [{PRIMARY}, _self_]`"
            )
        HydraConfig.instance().set_config(config)  # for ${hydra:...}
        return config


@contextmanager
def composer(folders: Sequence[str | Path] = (), name: str | None = None) -> Iterator[Composer]:
    made = Composer(folders, name or PRIMARY)
    with made.active():
        yield made


def _exchange(state: dict[type, Any]) -> dict[type, Any]:
    instances = Singleton._instances
    kinds = (HydraConfig, JobRuntime, version.VersionBase)
    before: dict[type, Any] = {kind: instances.pop(kind) for kind in kinds if kind in instances}
    instances.update(state)
    return before


def hydra_arguments() -> argparse.ArgumentParser:
    return get_args_parser()


def _explain(error: BaseException) -> str:
    message = str(error).split("Config search path:")[0].split("Search path:")[0].strip()
    cause = error.__cause__ or error.__context__
    if isinstance(cause, ConfigKeyError) and cause.object_type is not None:
        known = [item.name for item in fields(cause.object_type)]
        where = message.partition(":")[0]
        return f"{where}: unknown key '{cause.full_key}'; {suggest(str(cause.key), known)}"
    return message or str(cause)
