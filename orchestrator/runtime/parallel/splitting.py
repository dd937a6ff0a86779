"""Chooses the rules of `parallel.tensor`, and applies them together with `parallel.expert`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.core.errors import InvalidTrial
from orchestrator.core.spec import Spec
from orchestrator.core.workload import Workload
from orchestrator.runtime.backend.torch_private import tensors_in
from orchestrator.runtime.model import assembly
from orchestrator.runtime.model.feed import sample_batch, to_device
from orchestrator.runtime.parallel import pairing, pairs
from orchestrator.runtime.parallel.collectives import AxisGroup
from orchestrator.runtime.parallel.experts import Experts
from orchestrator.runtime.parallel.mesh import ParallelDims, unsharded
from orchestrator.runtime.parallel.rules import split_dims
from orchestrator.runtime.parallel.survey.flow import Flow
from orchestrator.runtime.parallel.survey.run import state_kept
from orchestrator.runtime.parallel.tensor import TensorParallel


class Splitting:
    def __init__(
        self,
        spec: Spec,
        workload: Workload,
        dims: ParallelDims,
        device: torch.device,
        chunked: nn.Module | None,
    ) -> None:
        """`chunked` is the output layer, if the loss computes that itself."""
        self._chunked = chunked
        self._spec, self._workload, self._dims, self._device = spec, workload, dims, device
        self._model, self._options = workload.model, spec.parallel_options
        self.tensor: TensorParallel | None = None
        self.experts: Experts | None = None
        # Replicated over "tensor", but seeing only part of the features or the batch.
        self.partial_names: set[str] = set()
        self.notes: list[str] = []

    def apply(
        self, flow: Callable[[], Flow], loss: Callable[[Any, Any], Any], *, has_values: bool
    ) -> None:
        model, options = self._model, self._options
        self._check_heads()
        if options.tensor == 1:
            split_dims(model, options.rules or [], 1)  # unused, but a mistake in them is a mistake
        if self._spec.degree("tensor") == 1:
            return
        if options.expert > 1:
            self.experts = Experts(model, AxisGroup.of(self._dims.whole, "tensor"))
        rules, inferred, head = self._rules(flow) if options.tensor > 1 else ([], [], None)
        if not (rules or self.experts):
            return
        self.tensor = tensor = self._tensor_parallel(rules)
        if hasattr(model, "split_over") and not options.rules and options.tensor > 1:
            self.partial_names = tensor.let_the_model_split()
        if has_values:
            tensor.slice(list(model.modules()))
        if self.experts:
            self.experts.share_out(self._device)
        found = inferred or tensor.neighbours()
        if found and has_values and (inferred or options.rules):
            self._try(tensor, found, loss)
        elif inferred:
            self.notes.append(
                "outputs are gathered after each split layer: inferred rules cannot be tried on a "
                "model that is built on meta. Give Workload(rules=...)"
            )
        else:
            pairing.trust(tensor, found)
        if head is not None:
            tensor.keep_logits_split(head)

    def _check_heads(self) -> None:
        options, heads = self._options, self._workload.heads
        if heads and heads % (options.context * (1 if options.rules else options.tensor)):
            raise InvalidTrial(
                f"parallel.tensor={options.tensor} and parallel.context={options.context} do not "
                f"divide the model's {heads} heads"
            )

    def _rules(self, flow: Callable[[], Flow]) -> tuple[list[Any], list[pairs.Pair], str | None]:
        """Also the pairs, if they were inferred, and the output layer, if its logits stay split."""
        model, options, degree = self._model, self._options, self._options.tensor
        rules: list[Any] = list(
            options.rules or self._workload.rules or pairs.own_plan(model, degree)
        )
        linears = [path for path, module in model.named_modules() if type(module) is nn.Linear]
        head = linears[-1] if options.vocab and linears else None
        inferred = []
        if not (rules or self._dims.asked_for):  # if it has asked, the workload shards itself
            left_out = {model.get_submodule(head)} if head else set()
            left_out |= {self._chunked} if self._chunked else set()
            left_out |= self.experts.modules if self.experts else set()
            inferred = pairs.find_pairs(model, flow(), degree, left_out)
            rules = pairs.rules_for(model, inferred)
            if rules:
                self.notes.append(
                    f"parallel.rules were inferred for {len(inferred)} pairs of layers"
                )
            elif not (head or self._dims.asked_for):
                raise InvalidTrial(
                    f"parallel.tensor={degree} needs parallel.rules: the model has no plan of its "
                    f"own, and no attention or MLP of linear layers that {degree} divides"
                )
        if head is not None:
            rules.append({"match": f"{head}.weight".lstrip("."), "spec": ["tensor"]})
        return rules, inferred, head

    def _tensor_parallel(self, rules: list[Any]) -> TensorParallel:
        dims = split_dims(self._model, rules, self._spec.degree("tensor"))
        stacked, unshared = (
            (self.experts.stacked, self.experts.unshared) if self.experts else ((), ())
        )
        for name in sorted(dims.keys() & {*stacked, *unshared}):
            raise InvalidTrial(f"parallel.expert shares out {name}, so no rule may split it")
        tensor = TensorParallel(self._model, dims, self._dims.whole)
        tensor.split_dims |= dict.fromkeys(stacked, 0)
        return tensor

    def _try(self, tensor: TensorParallel, found: list[pairs.Pair], loss: Any) -> None:
        model = self._model.to(self._device)
        outcome = pairing.try_pairs(tensor, model, found, lambda: self._gradients(loss))
        self.partial_names |= {n for n, p in model.named_parameters() if p in outcome.partial}
        self.notes += [
            f"outputs are gathered before {pattern}: the code in between does not work on a slice "
            "of the features"
            for pattern in outcome.gathered
        ]

    def _gradients(self, loss: Callable[[Any, Any], Any]) -> dict[Tensor | None, Tensor]:
        """A small batch's, with nothing changed and no dropout."""
        model, size = self._model, min(self._spec.batch_size, 2)
        with unsharded(), state_kept(model, loss, self._device), assembly.evaluating(model):
            batch = to_device(sample_batch(self._workload, size), self._device)
            result = torch.stack([t.float().sum() for t in tensors_in(loss(model, batch))]).sum()
            trained = [p for p in model.parameters() if p.requires_grad and result.requires_grad]
            found = torch.autograd.grad(result, trained, materialize_grads=True) if trained else ()
        return {None: result.detach()} | dict(zip(trained, found, strict=True))
