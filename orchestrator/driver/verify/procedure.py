"""What verifying a model and verifying a script have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from orchestrator.core.spec import Spec
from orchestrator.core.task import Outcome, Task
from orchestrator.driver.scheduler import Request, Script
from orchestrator.driver.verify.reference import in_fp32
from orchestrator.driver.verify.verdict import NoVerdict, Verdict


class Procedure(ABC):
    def __init__(
        self,
        spec: Spec,
        run_own: Callable[[Task], Script[Outcome]],
        seen: Callable[[Outcome], None],
    ) -> None:
        """`run_own` runs a task of the trial itself. `seen` is shown the reference's outcomes."""
        self._timed, self._run_own, self._seen = spec, run_own, seen
        self._notes: list[str] = []
        # Whether there is a difference that rounding has not yet explained.
        self._differs = False

    def run(self, timed_losses: list[float]) -> Script[Verdict]:
        try:
            verdict = yield from self._verify(timed_losses)
        except NoVerdict as error:
            return Verdict(None, str(error), details={"failed": self._differs})
        if verdict.verified is not False and (exact := in_fp32(self._compared)):
            # A low precision's tolerance would hide a small fault of the layout or the capture.
            closer = yield from type(self)(exact, further_run, self._seen).run([])
            if closer.verified is False:
                return replace(closer, reason=f"with the same settings in fp32, {closer.reason}")
            if closer.verified is None:
                self._notes.append(f"its settings were not checked in fp32 too: {closer.reason}")
        return replace(verdict, notes=self._notes if verdict.verified else [])

    @property
    def _compared(self) -> Spec:
        """The trial's side of the comparison."""
        return self._timed

    @abstractmethod
    def _verify(self, timed_losses: list[float]) -> Script[Verdict]: ...


def further_run(task: Task) -> Script[Outcome]:
    """One whose failure is not the trial's."""
    outcome = yield Request(task)
    if outcome.failure:
        raise NoVerdict("a further run of the trial", outcome.failure)
    return outcome
