"""Makes the points of a large grid without OmegaConf, which takes milliseconds for each.

Most swept keys are independent: no interpolation reads them, so a value changes nothing but its
own place. The config is resolved once for each combination of the other keys, and the independent
ones are set on copies of that.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from orchestrator.config.axes import SweepAxis
from orchestrator.config.expansion import Base, Expansion, Experiment
from orchestrator.config.schema import SHARED, Config
from orchestrator.config.validate import GROUP_SCHEMAS, typed
from orchestrator.core.rules import rules_of
from orchestrator.core.space import Settings
from orchestrator.core.spec import Spec

_PLAIN_KEY = re.compile(r"[a-zA-Z_][\w-]*(\.[a-zA-Z_][\w-]*)*")
# Any other interpolation may read any key.
_PLAIN_INTERPOLATION = re.compile(
    r"\$\{(?:(?:oc\.env|now):[^${}]*|hydra:runtime\.cwd"
    r"|(?:oc\.select:)?([\w.-]*\w)(?:,[^${}]*)?)\}"
)
_FIT_TO_THE_GLOBAL_BATCH = ("global_batch", "batch_size", "accumulation", "world_size", "parallel")
_ABSENT = object()


@dataclass
class _Template:
    settings: Settings
    base: Base
    config: Config
    # The independent keys that it has, each with its resolved value.
    values: Settings = field(default_factory=dict)


class Templates:
    def __init__(self, expansion: Expansion, experiment: Experiment) -> None:
        self._expansion, self._experiment = expansion, experiment
        self._independent = set(_independent_keys(experiment, expansion.bases))
        self._templates: dict[str, _Template] = {}
        self._converted: dict[tuple[int, str, str], Any] = {}

    def config(self, settings: Settings) -> tuple[Config, Base]:
        """As `typed` gives it, for a point of the grid. It shares what is equal with the others."""
        others = {key: value for key, value in settings.items() if key not in self._independent}
        if (template := self._templates.get(name := repr(others))) is None:
            template = self._templates[name] = self._template(others)
        config = _copy(template.config)
        for key in template.values:
            _set(config, key, self._resolved(template, key, settings[key]))
        return config, template.base

    def _template(self, settings: Settings) -> _Template:
        raw, base = self._expansion.config(self._experiment, settings)
        resolved = self._expansion.resolve(raw)
        # A key is absent if it belongs to another option of a swept group.
        values = {key: _get(resolved, key) for key in sorted(self._independent)}
        present = {key: value for key, value in values.items() if value is not _ABSENT}
        return _Template(settings, base, typed(resolved), present)

    def _resolved(self, template: _Template, key: str, value: Any) -> Any:
        """OmegaConf converts a value to its key's type, unless it is a number of that type."""
        first = self._experiment.axes[key].values[0]
        if type(value) is type(first) is type(template.values[key]) and not isinstance(value, str):
            return value
        if (case := (id(template.base), key, repr(value))) not in self._converted:
            raw, _ = self._expansion.config(self._experiment, template.settings | {key: value})
            self._converted[case] = _get(self._expansion.resolve(raw), key)
        return self._converted[case]


def _independent_keys(experiment: Experiment, bases: list[Base]) -> Iterator[str]:
    axes = experiment.axes
    texts = [value for base in bases for value in base.defaults.values() if isinstance(value, str)]
    texts += [repr(axis.values) for axis in axes.values()]
    written = "\n".join(text for text in texts if "${" in text)
    if "${" in _PLAIN_INTERPOLATION.sub("", written):
        return
    read = {name for path in _PLAIN_INTERPOLATION.findall(written) for name in path.split(".")}
    if "global_batch" in axes or any(base.defaults["global_batch"] for base in bases):
        read.update(_FIT_TO_THE_GLOBAL_BATCH)
    roots = rules_of(Spec).keys() - SHARED
    for key in (key for levels in experiment.dimensions for key in levels[0]):
        overlaps = any(key.startswith(f"{k}.") or k.startswith(f"{key}.") for k in axes)
        is_in_the_spec = _PLAIN_KEY.fullmatch(key) and key.partition(".")[0] in roots
        is_read = not read.isdisjoint(key.split("."))
        if is_in_the_spec and not (overlaps or is_read) and _sets_scalars(axes[key]):
            yield key


def _sets_scalars(axis: SweepAxis) -> bool:
    are_scalars = all(isinstance(value, str | int | float | None) for value in axis.values)
    is_plain = not re.search(r"\$\{|\?\?\?", repr(axis.values))
    return are_scalars and is_plain and not axis.group and axis.prefix != "~"


def _get(node: Any, key: str) -> Any:
    for name in key.split("."):
        node = node.get(name, _ABSENT) if isinstance(node, dict) else _ABSENT
    return node


def _set(config: Config, key: str, value: Any) -> None:
    """Copies what leads to it."""
    *parents, last = key.split(".")
    node: Any = config
    for name in parents:
        entries = node if isinstance(node, dict) else vars(node)
        node = entries[name] = _copy(entries[name])
    if not isinstance(node, dict):
        setattr(node, last, rules_of(node.__class__)[last].check(key, value))
    elif schema := GROUP_SCHEMAS.get(".".join(parents)):
        node[last] = rules_of(schema)[last].check(key, value)
    else:
        node[last] = value


def _copy(node: Any) -> Any:
    """`copy.copy` takes several times as long."""
    if isinstance(node, dict):
        return dict(node)
    copy = object.__new__(type(node))
    copy.__dict__ = vars(node).copy()
    return copy
