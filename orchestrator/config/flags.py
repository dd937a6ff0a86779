"""Hydra's command-line flags: where configs are found, and the flags that only print."""

import argparse
import copy
import io
import math
import os
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from orchestrator.config.axes import read_axis
from orchestrator.config.completion import completions
from orchestrator.config.composer import Composer, composer, hydra_arguments
from orchestrator.config.expansion import Expansion
from orchestrator.config.grid import check_size
from orchestrator.config.validate import typed
from orchestrator.core.errors import ConfigError, suggest
from orchestrator.core.space import product
from orchestrator.host.redaction import redact


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Hydra's namespace, with `config_dirs` for both of its flags that name a folder."""
    parser = hydra_arguments()
    parser.prog = "orchestrator"
    flags, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        hint = suggest(unknown[0], [f"--{name.replace('_', '-')}" for name in vars(flags)])
        raise ConfigError(f"unknown flag '{unknown[0]}'; {hint}")
    if flags.experimental_rerun:
        raise ConfigError("--experimental-rerun is not supported; name the same output to resume")
    if flags.resolve and not (flags.cfg or flags.help):
        raise ConfigError("--resolve goes with --cfg or --help")
    flags.config_dirs = [folder for folder in (flags.config_dir, flags.config_path) if folder]
    if flags.config_path and Path(flags.config_path, "config.yaml").is_file():
        flags.config_name = flags.config_name or "config"
    return flags


def print_if_asked(flags: argparse.Namespace, usage: str, commands: Sequence[str]) -> bool:
    """Answers --help, --cfg, --info and the like. False if the flags ask for a run."""
    if not (flags.help or flags.hydra_help or flags.cfg or flags.info or flags.shell_completion):
        return False
    with composer(flags.config_dirs, flags.config_name) as source:
        if flags.help:
            print(f"{usage}\nConfig groups (GROUP=OPTION):")
            for group in source.groups():
                line = f"  {group}: {', '.join(source.options(group))}"
                print(textwrap.fill(line, 100, subsequent_indent="    "))
            if flags.resolve:
                print(f"\nConfig:\n{_job_configs(source, flags)[0]}")
        elif flags.hydra_help:
            source.hydra.hydra_help(source.name, hydra_arguments(), flags)
        elif flags.shell_completion and any(o.startswith("query=") for o in flags.overrides):
            print("\n".join(completions(source, os.environ.get("COMP_LINE", ""), commands)))
        elif flags.shell_completion:
            source.hydra.shell_completion(source.name, flags.overrides)
        elif flags.cfg == "job":
            print("---\n".join(_job_configs(source, flags)), end="")
        else:
            with redirect_stdout(io.StringIO()) as shown:
                _show_through_hydra(source, flags)
            print(redact(shown.getvalue()), end="")
    return True


def _job_configs(source: Composer, flags: argparse.Namespace) -> list[str]:
    texts = []
    for config in _each_config(source, flags):
        node: Any = config
        if flags.package not in (None, "_global_"):
            node = OmegaConf.select(node, flags.package)
            if node is None:
                raise ConfigError(f"--package {flags.package}: the config has no such key")
        texts.append(OmegaConf.to_yaml(node) if OmegaConf.is_config(node) else f"{node}\n")
    return list(dict.fromkeys(texts))


def _each_config(source: Composer, flags: argparse.Namespace) -> Iterator[DictConfig]:
    expansion = Expansion(source, flags.overrides, intervals=True)
    for experiment in expansion.experiments:
        check_size(math.prod(map(len, experiment.dimensions)))
        for settings in product(experiment.dimensions):
            config, _ = expansion.config(experiment, settings)
            shown = OmegaConf.to_container(config)
            try:
                resolved = expansion.resolve(config)
            except ConfigError:  # printing it is how one finds what is missing
                if flags.resolve:
                    raise
            else:
                typed(copy.deepcopy(resolved))
                shown = resolved if flags.resolve else shown
            yield OmegaConf.create(redact(shown))


def _show_through_hydra(source: Composer, flags: argparse.Namespace) -> None:
    for line in flags.overrides:
        if len(read_axis(source, line).values) > 1:
            raise ConfigError(f"'{line}' is a sweep; only `--cfg job` shows more than one point")
    source.compose(flags.overrides)
    if flags.cfg:
        source.hydra.show_cfg(source.name, flags.overrides, flags.cfg, flags.package, flags.resolve)
    else:
        source.hydra.show_info(flags.info, source.name, flags.overrides)
