"""What a shell may complete. Hydra's own answers fail once a line holds a sweep or a command."""

from collections.abc import Iterable
from typing import Any, cast

from omegaconf import OmegaConf

from orchestrator.config.composer import Composer
from orchestrator.config.schema import Config
from orchestrator.core.rules import rules_of
from orchestrator.core.settings import flatten


def completions(composer: Composer, line: str, commands: Iterable[str]) -> list[str]:
    words = line.split()[1:]
    *before, word = [*words, ""] if line.endswith(" ") or not words else words
    options = {group: composer.options(group) for group in composer.groups()}
    key, equals, typed = word.partition("=")
    if equals:
        choices = {name: rule.choices for name, rule in rules_of(Config).items()} | options
        done = f"{key}={typed[: typed.rfind(',') + 1]}"
        candidates = [done + value for value in choices.get(key, ())]
    else:
        chosen = [w for w in before if w.partition("=")[2] in options.get(w.partition("=")[0], ())]
        config = cast(Any, OmegaConf.to_container(composer.compose(chosen)))
        keys = [*options, *(key for key, _ in flatten(config) if not key.startswith("hydra."))]
        candidates = [f"{key}=" for key in keys] + ([] if before else list(commands))
    return sorted({candidate for candidate in candidates if candidate.startswith(word)})
