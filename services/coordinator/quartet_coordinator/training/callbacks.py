"""The user's part in a run: callbacks that are told of it, and state that it keeps for them."""

from collections.abc import Mapping

from quartet.caller.events import Event
from quartet.caller.link import Caller
from quartet_coordinator.console import report
from quartet_coordinator.environments.workers import WorkerPool


def has_callbacks() -> bool:
    return bool(Caller.current and Caller.current.request.has_callbacks)


async def tell_callbacks(event: Event) -> None:
    if has_callbacks() and (caller := Caller.current):
        event.stage = caller.stage
        caller.has_stopped_the_run |= await caller.ask("tell", event=event)


def begin_stage(name: str) -> None:
    if Caller.current:
        Caller.current.stage = name


def is_stopped_by_callback() -> bool:
    return bool(Caller.current and Caller.current.has_stopped_the_run)


def restore_callers_state(texts: Mapping[str, str]) -> None:
    """A run that has nothing left to do still leaves the caller's objects as it ended."""
    if Caller.current:
        Caller.current.call("restore_state", texts=texts)


class UserState:
    """It is the state of the caller's objects and of the environments, as texts by name."""

    def __init__(self, workers: WorkerPool | None) -> None:
        caller = Caller.current
        self._caller = caller if caller and caller.request.has_state else None
        self._workers = workers
        self._first: Mapping[str, str] | None = None
        self._unclaimed: Mapping[str, str] = {}  # Later checkpoints keep what nothing restores.

    async def save(self) -> dict[str, str]:
        texts = {
            **self._unclaimed,
            **(await self._workers.exchange_state() if self._workers else {}),
        }
        return texts | (await self._caller.ask("save_state") if self._caller else {})

    async def restore(self, texts: Mapping[str, str], step: int) -> None:
        """What a checkpoint lacks goes back to how it was when the command began."""
        if self._first is None:
            self._first = first = await self.save()
            self._unclaimed = {name: text for name, text in texts.items() if name not in first}
            for name in self._unclaimed:
                report(f"The checkpoint has the state of {name}, but nothing was given to take it.")
            for name in (name for name in first if step and name not in texts):
                report(f"The checkpoint has no state of {name}, which goes on as it was given.")
        else:
            texts = {**self._first, **texts}
        if self._workers:
            await self._workers.exchange_state(texts)
        if self._caller:
            await self._caller.ask("restore_state", texts=texts)
