"""What a rank's process starts with: its folder, its imports and torchrun's variables."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.cluster.node.leading_imports import leading_imports
from orchestrator.cluster.node.preload import Import, Preload
from orchestrator.core.spec import Spec
from orchestrator.core.task import Launch, Task
from orchestrator.host.fingerprints import is_users
from orchestrator.host.machine import require_linux


@dataclass(frozen=True)
class Share:
    """The part of a gang that one node runs."""

    task: Task
    node_rank: int
    ranks: range
    gpus: list[str]
    master: tuple[str, int]
    nodes: int = 1


@dataclass(frozen=True)
class Workspace:
    """What the ranks of a whole sweep have in common."""

    folder: str
    import_paths: list[str]
    preload: list[str]
    # Defaults, for variables that neither the node nor the trial sets.
    env: dict[str, str]
    # By the workload's target: the libraries that it imports before any code of its own runs.
    imports: dict[str, list[Import]] = field(default_factory=dict)
    # The trial that is likely to run first.
    first: Spec | None = None

    @classmethod
    def here(cls, specs: Sequence[Spec], env: dict[str, str]) -> "Workspace":
        require_linux()
        preload = []
        if any(spec.compiles for spec in specs):
            preload.append("orchestrator.runtime.backend.inductor:preload")
        if any(
            spec.workload["_target_"].startswith("orchestrator.workloads.hf.") for spec in specs
        ):
            preload += ["transformers.modeling_utils", "transformers.models.auto.modeling_auto"]
        paths = [os.path.abspath(path) for path in sys.path if is_users(path)]
        folder = os.getcwd()
        targets = {spec.workload["_target_"] for spec in specs}
        imports = {target: leading_imports(target, [folder, *paths]) for target in targets}
        return cls(folder, paths, preload, env, imports, next(iter(specs), None))

    def preload_for(self, spec: Spec) -> Preload:
        if imports := self.imports.get(spec.workload.get("_target_", "")):
            return Preload(self.preload, imports, [self.folder, *self.import_paths])
        return Preload(self.preload)

    def moved_to(self, folder: str) -> "Workspace":
        """Paths outside the working folder mean nothing on another machine."""
        inside = [
            Path(path) for path in self.import_paths if Path(path).is_relative_to(self.folder)
        ]
        paths = [str(folder / path.relative_to(self.folder)) for path in inside]
        return replace(self, folder=folder, import_paths=paths)

    def launch(self, share: Share, rank: int, cores: list[int], env: dict[str, str]) -> Launch:
        spec = share.task.spec
        variables = {
            "RANK": rank,
            "WORLD_SIZE": spec.world_size,
            "LOCAL_RANK": rank - share.ranks.start,
            "LOCAL_WORLD_SIZE": len(share.ranks),
            "GROUP_RANK": share.node_rank,
            "GROUP_WORLD_SIZE": share.nodes,
            "ROLE_NAME": "default",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": spec.world_size,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "MASTER_ADDR": share.master[0],
            "MASTER_PORT": share.master[1],
            "CUDA_VISIBLE_DEVICES": ",".join(share.gpus),
            "OMP_NUM_THREADS": spec.cpus_per_rank,
            "MKL_NUM_THREADS": spec.cpus_per_rank,
        }
        # Libraries take it as the sign of torchrun. A script gets it once it proves to want that.
        if spec.kind != "script":
            variables["TORCHELASTIC_RUN_ID"] = spec.id
        env = env | spec.env | {name: str(value) for name, value in variables.items()}
        return Launch(share.task, self.folder, self.import_paths, env, cores)
