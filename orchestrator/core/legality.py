"""Which settings cannot go together. Each function gives the reason, or None."""

import re
from typing import TYPE_CHECKING

from orchestrator.core.options import AUTO, EAGER, FP32, LOW_PRECISIONS, MESH_AXES, REPLICA_AXES

if TYPE_CHECKING:
    from orchestrator.core.spec import Spec


def why_illegal(spec: "Spec") -> str | None:
    if spec.nodes and spec.world_size % spec.nodes:
        return f"world_size={spec.world_size} does not divide evenly over nodes={spec.nodes}"
    if spec.global_batch not in (None, spec.samples_per_step):
        return (
            f"global_batch={spec.global_batch} is not batch_size={spec.batch_size} x "
            f"accumulation={spec.accumulation} x {spec.replicas} replicas"
        )
    if not spec.sees_the_model:
        return _illegal_without_a_model(spec)
    precision, capture = spec.number_format, spec.capture_mode
    if spec.device != AUTO and not precision.runs_on(spec.device):
        devices = " and ".join(precision.devices or ()).upper()
        return f"precision={spec.precision} exists only on {devices} devices"
    if spec.kind == "script":
        return _illegal_for_a_script(spec)
    if spec.master_weights and not precision.is_low:
        low = " or ".join(LOW_PRECISIONS)
        return f"master_weights=true needs precision={low}, not {spec.precision}"
    if spec.mode == "infer" and capture.trains_only:
        return f"capture={capture.name} captures the optimizer's work, and mode=infer has none"
    return _illegal_kernels(spec) or _illegal_layout(spec)


def _illegal_kernels(spec: "Spec") -> str | None:
    kernels, options = spec.kernels, spec.parallel_options
    of_a_gpu = {
        "kernels.cudnn_benchmark": kernels.cudnn_benchmark,
        "loader.prefetch": spec.loader.prefetch,
    }
    for key in (key for key, is_set in of_a_gpu.items() if is_set):
        if spec.device != AUTO and not spec.on_gpus:
            return f"{key}=true has no effect without a GPU"
    if kernels.loss_chunk and (spec.mode == "infer" or options.vocab):
        return "kernels.loss_chunk cannot take mode=infer or parallel.vocab"
    if kernels.channels_last and spec.sharding.shards_parameters:
        return "kernels.channels_last=true cannot take parallel=fsdp, whose shards are contiguous"
    if spec.number_format.convert and options.tensor > 1:
        return f"precision={spec.precision} cannot take parallel.tensor={options.tensor}"
    if spec.number_format.convert and spec.capture_mode.replays_whole_step:
        mode = spec.capture_mode.name
        return f"capture={mode} cannot take precision={spec.precision}; use compile"
    return None


def _illegal_without_a_model(spec: "Spec") -> str | None:
    """A row may not claim a setting that had no effect."""
    passed_on = spec.kind == "command" and re.search(
        rf"{{precision}}|{spec.precision}", str(spec.workload)
    )
    needing_a_model = {
        f"capture={spec.capture_mode.name}": spec.capture_mode is not EAGER,
        f"precision={spec.precision}": spec.number_format is not FP32 and not passed_on,
        "a parallel layout": spec.sharded,
        f"checkpointing={str(spec.checkpointing).lower()}": spec.checkpointing,
        **dict.fromkeys(spec.kernel_settings, True),
        "data": spec.data.get("_target_"),
        "transform": spec.transform,
        "loader": spec.loader_settings,
    }
    for what in (what for what, asked in needing_a_model.items() if asked):
        return f"{what} has no effect on workload={spec.kind}"
    if spec.kind == "collectives" and spec.world_size < 2:
        return "workload=collectives needs world_size=2 or more"
    return None


def _illegal_for_a_script(spec: "Spec") -> str | None:
    if spec.number_format.scales_loss:
        return f"precision={spec.precision} needs a loss scaler in the script's own loop; use bf16"
    converts = [f"precision={spec.precision}"] if spec.number_format.convert else []
    for asked in (*converts, *spec.kernel_settings):
        return f"{asked} cannot be applied to a script from outside; give a Workload"
    plain, passed_on = type(spec)(), str(spec.workload)
    of_the_loop = ("mode", "batch_size", "accumulation", "clip_grad_norm", "master_weights")
    its_own = {
        key: getattr(spec, key) != getattr(plain, key) and f"{{{key}}}" not in passed_on
        for key in of_the_loop
    }
    its_own |= dict.fromkeys(spec.overrules, True)
    its_own["data"] = bool(spec.data.get("_target_"))
    its_own["parallel"] = spec.parallel_options != plain.parallel_options
    for key in (key for key, is_set in its_own.items() if is_set):
        return (
            f"{key} is the script's own choice, and cannot be set from outside; sweep the "
            "script's argument with workload.args.NAME"
        )
    return None


def _illegal_layout(spec: "Spec") -> str | None:
    options, ranks = spec.parallel_options, spec.data_parallel_size
    degrees = {axis: spec.degree(axis) for axis in reversed(REPLICA_AXES)}
    if options.tensor not in (1, options.expert) and options.expert > 1:
        return (
            f"parallel.expert={options.expert} uses the tensor-parallel ranks, so "
            f"parallel.tensor is 1 or {options.expert}, not {options.tensor}"
        )
    if options.expert > 1 and options.tensor > 1 and options.sequence:
        return (
            f"parallel.expert={options.expert} needs its ranks to see the same tokens, and "
            "parallel.sequence=true gives each a part"
        )
    keys = {axis: f"parallel.{axis}={n}" for axis, n in degrees.items() if n > 1}
    keys |= {"tensor": f"parallel.expert={options.expert}"} if options.expert > 1 else {}
    split = " x ".join(keys.values())
    layout = split or f"parallel={spec.sharding.name}"
    if spec.world_size % spec.ranks_per_replica:
        return f"{split} does not divide world_size={spec.world_size}"
    if spec.nodes and (per_node := spec.world_size // spec.nodes) % degrees["tensor"]:
        return (
            f"{keys['tensor']} must stay within a node, and "
            f"nodes={spec.nodes} leaves {per_node} ranks on each"
        )
    if ranks % (options.shard or 1):
        return f"parallel.shard={options.shard} does not divide the {ranks} data-parallel ranks"
    if spec.master_weights and options.gather != AUTO:
        return f"master_weights=true cannot take parallel.gather={options.gather}"
    mode = spec.capture_mode
    if options.wire and not spec.sharded:
        layout, takes = f"parallel.compress={options.compress}", not mode.replays_whole_step
    elif not spec.sharded:
        return None
    else:
        eager_only = options.expert > 1 or not all(MESH_AXES[a].is_replayable for a in keys)
        takes = not (mode.replays_whole_step and eager_only)
    if not (mode.takes_sharding and takes):
        return f"capture={mode.name} cannot take {layout}; use compile or harvest"
    return None
