"""Users' config files, as editors save them and as people write them."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.core.errors import ConfigError

MOST_BYTES = 2**20
MOST_VALUES = 10_000
_ENDINGS = (".yaml", ".yml")
_PACKAGE = re.compile(r"(?:^|[\r\n])\s*#\s*@package\s+(\S+)")
# What word processors and web pages put in place of plain characters.
_LOOKALIKE = re.compile(r"[^#\"']*?([\u00a0\u200b\u2018\u201c])")


class UserFiles(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "orchestrator"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return bool(self._files(config_path))

    def list(self, config_path: str, results_filter: ObjectType | None) -> Any:
        entries = [*Path(self.path, config_path).iterdir()]
        by_kind = {
            ObjectType.GROUP: {e.name for e in entries if e.is_dir() and e.name != "__pycache__"},
            ObjectType.CONFIG: {e.stem for e in entries if e.suffix.lower() in _ENDINGS},
        }
        kinds = [results_filter] if results_filter else by_kind
        return sorted({name for kind in kinds for name in by_kind[kind]})

    def load_config(self, config_path: str) -> ConfigResult:
        file, *others = self._files(config_path)
        if others:
            raise ConfigError(f"{file} and {others[0].name} have the same name; keep one")
        text = _read(file)
        is_experiment = config_path.startswith("experiment/")
        if is_experiment and not text.strip():
            raise ConfigError(f"{file} is empty")
        config = _parse(file, text)
        # An experiment can mean nothing but the global package.
        usual = "_global_" if is_experiment else None
        package = stated[1] if (stated := _PACKAGE.search(text)) else usual
        return ConfigResult(self.provider, f"file://{self.path}", config, {"package": package})

    def _files(self, config_path: str) -> tuple[Path, ...]:
        path = Path(self.path, config_path)
        stem = path.stem if path.suffix.lower() in _ENDINGS else path.name
        endings = [*_ENDINGS, *map(str.upper, _ENDINGS)]
        return tuple(file for end in endings if (file := path.parent / (stem + end)).is_file())


def read_mapping(file: Path) -> Any:
    """A YAML file that is no Hydra config, as plain data."""
    try:
        return OmegaConf.to_container(_parse(file, _read(file)))
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None


def _parse(file: Path, text: str) -> Any:
    try:
        _check_size(file, yaml.compose(text, yaml.SafeLoader))
        return OmegaConf.create(text if text.strip() else "{}")
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise ConfigError(f"{file}{_explain(error, text)}") from None


def _read(file: Path) -> str:
    if file.stat().st_size > MOST_BYTES:
        raise ConfigError(f"{file} is over the limit of {MOST_BYTES:,} bytes for a config")
    data = file.read_bytes()
    try:
        text = yaml.reader.Reader(data).prefix(len(data)).strip("\ufeff\0")
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{file} is not UTF-8 text ({error.reason}); save it as that") from None
    for number, line in enumerate(text.splitlines(), 1):
        if odd := _LOOKALIKE.match(line):
            raise ConfigError(
                f"{file}, line {number}: U+{ord(odd[1]):04X} looks like a plain space or quote, "
                "but is not one; retype it, or put the value in plain quotes"
            )
    return text


def _check_size(file: Path, root: yaml.Node | None) -> None:
    """Counts what aliases expand to, which a few lines can make billions."""
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{file}: expected `key: value` lines")
    waiting, seen = [root], 0
    while waiting:
        node = waiting.pop()
        if isinstance(node, yaml.MappingNode):
            waiting += [part for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value
        if (seen := seen + 1) > MOST_VALUES:
            raise ConfigError(
                f"{file} holds more than the limit of {MOST_VALUES:,} values, aliases expanded"
            )


def _explain(error: Exception, text: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f": {str(error).splitlines()[0]}"
    number = error.problem_mark.line
    has_tab = "\t" in f"{text} ".splitlines()[number]
    problem = "YAML allows no tab here; use spaces" if has_tab else error.problem
    return f", line {number + 1}: {problem}"
