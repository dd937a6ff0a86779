"""Takes back what a run did to tensors and to the random generators."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.device import is_accelerator
from orchestrator.runtime.capture.recording.recording import Fixed


class Undo:
    """The generators' states as they are now, and the first content of all that is saved."""

    def __init__(
        self, device: torch.device, written: Iterable[Fixed] = (), *, may_spill: bool = True
    ) -> None:
        """With `may_spill`, a copy goes to the host if it would fill more than half of a GPU."""
        self._device, self._may_spill = device, may_spill and is_accelerator(device)
        self._states = [(each, each.get_state()) for each in seeds.generators(device)]
        self._saved: dict[StorageWeakRef, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        for view in written:
            self.save(view.storage)

    def save(self, storage: torch.UntypedStorage) -> None:
        if (key := StorageWeakRef(storage)) not in self._saved:
            size = storage.nbytes()
            self._saved[key] = (
                storage,
                torch.UntypedStorage(size, device=self._room(size)).copy_(storage),
            )

    def _room(self, size: int) -> torch.device:
        if not self._may_spill:
            return self._device
        free, total = torch.accelerator.get_memory_info(self._device)
        return self._device if free - size > total // 2 else torch.device("cpu")

    def restore_memory(self, only: set[StorageWeakRef] | None = None) -> None:
        # Backwards, since a flat buffer overlaps its parts and the earliest content is right.
        for key, (storage, content) in reversed(self._saved.items()):
            if only is None or key in only:
                storage.copy_(content)

    def restore(self) -> None:
        self.restore_memory()
        for generator, state in self._states:
            generator.set_state(state)


@contextmanager
def leaving_no_trace(device: torch.device, written: Iterable[Fixed] = ()) -> Iterator[Undo]:
    undo = Undo(device, written)
    try:
        yield undo
    finally:
        undo.restore()
