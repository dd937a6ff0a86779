"""Hydra's composition, without disturbing a Hydra app that is calling us.

Every use of `hydra._internal` is in this file.
"""

import argparse
import os
import re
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
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from orchestrator.config.files import UserFiles
from orchestrator.config.measure import mark_defaults
from orchestrator.config.schema import BUILT_IN, Config
from orchestrator.core.errors import ConfigError, closest, suggest
from orchestrator.host.redaction import learn, redact

PRIMARY = "orchestrator"


def _open_schema() -> DictConfig:
    """Its keys keep their types, and users' groups and helper keys may stand beside them."""
    typed = OmegaConf.structured(Config)
    mark_defaults(typed)
    return OmegaConf.create({name: typed._get_node(name) for name in typed})


ConfigStore.instance().store(name="orchestrator_schema", node=_open_schema(), provider=PRIMARY)


class Composer:
    def __init__(self, folders: Sequence[str | Path], name: str) -> None:
        SourcesRegistry.instance().register(UserFiles)
        self._state: dict[type, Any] = {}
        self._options: dict[str, list[str]] = {}
        self._search_path: list[str] = []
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
            key, _, value = line.partition("=")
            learn({key: value})
            cause = str(error).splitlines()[0]
            raise ConfigError(
                f"cannot read the override '{line}': {cause}. Write KEY=VALUE, and quote "
                "special characters inside the value: \"key='a (b)'\""
            ) from None

    def options(self, group: str) -> list[str]:
        """A config group's options; none if `group` is an ordinary key."""
        if group not in self._options:
            with _explaining():
                self._options[group] = self.hydra.config_loader.get_group_options(
                    group, config_name=self.name, overrides=self._search_path
                )
        return self._options[group]

    def search_as(self, overrides: Sequence[str]) -> None:
        """Groups are looked for on any `hydra.searchpath` among these too."""
        lines = [line for line in overrides if line.lstrip("+").startswith("hydra.searchpath=")]
        if lines != self._search_path:
            self._search_path, self._options = lines, {}

    def set_job(self, hydra: DictConfig, number: int, folder: str, name: str) -> None:
        """What `${hydra:...}` gives for one point of the grid. `name` lists its settings."""
        config = OmegaConf.create({"hydra": hydra})
        with read_write(config.hydra):
            job = {"num": number, "id": str(number), "override_dirname": name}
            config.hydra.job.merge_with(job)
            own = os.path.join(folder, str(config.hydra.sweep.subdir))
            config.hydra.runtime.output_dir = os.path.abspath(own)
        HydraConfig.instance().set_config(config)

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
        with _explaining(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")
            config = self.hydra.config_loader.load_configuration(
                self.name, list(overrides), RunMode.RUN
            )
        if missing := [item.name for item in fields(Config) if item.name not in config.keys()]:  # noqa: SIM118
            raise ConfigError(
                f"the config '{self.name}' has no '{missing[0]}'; "
                f"begin it with `defaults: [{PRIMARY}, _self_]`"
            )
        _check_helper_keys(config)
        HydraConfig.instance().set_config(config)  # for ${hydra:...}
        return config


@contextmanager
def composer(folders: Sequence[str | Path] = (), name: str | None = None) -> Iterator[Composer]:
    made = Composer(folders, name or PRIMARY)
    try:
        with made.active():
            yield made
    except ConfigError as error:  # it may quote an override, and a notebook keeps it
        error.args = (redact(str(error)),)
        raise


def _exchange(state: dict[type, Any]) -> dict[type, Any]:
    instances = Singleton._instances
    kinds = (HydraConfig, JobRuntime, version.VersionBase)
    before: dict[type, Any] = {kind: instances.pop(kind) for kind in kinds if kind in instances}
    instances.update(state)
    return before


def hydra_arguments() -> argparse.ArgumentParser:
    return get_args_parser()


def _check_helper_keys(config: DictConfig) -> None:
    """One that nothing refers to, and that is much like a key of ours, is a typo."""
    known = [item.name for item in fields(Config)]
    if others := [str(key) for key in config if key not in (*known, "hydra")]:
        text, groups = str(OmegaConf.to_container(config)), config.hydra.runtime.choices
        for key in (key for key in others if f"${{{key}" not in text and key not in groups):
            if match := closest(key, known, cutoff=0.8):
                raise ConfigError(f"unknown key '{key}'; did you mean '{match}'?")


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise ConfigError(_explain(error)) from None


def _explain(error: BaseException) -> str:
    message = str(error).split("Config search path:")[0].split("Search path:")[0].strip()
    cause = error.__cause__ or error.__context__
    if isinstance(cause, ConfigKeyError) and cause.object_type is not None:
        known = [item.name for item in fields(cause.object_type)]
        where = message.partition(":")[0]
        return f"{where}: unknown key '{cause.full_key}'; {suggest(str(cause.key), known)}"
    if empty := re.search(r"(?:not Optional|value 'None' .*)\s+full_key: (\S+)", message):
        return f"{message.partition(':')[0]}: '{empty[1]}' is empty; give it a value or remove it"
    return message or str(cause)
