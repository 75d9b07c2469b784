"""Running calls side by side."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


class _Group(asyncio.TaskGroup):
    def __init__(self) -> None:
        super().__init__()
        self.running: set[asyncio.Task[Any]] = set()

    def create_task(self, *arguments: Any, **options: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any] = super().create_task(*arguments, **options)
        self.running.add(task)
        task.add_done_callback(self.running.discard)
        return task


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Opens a task group that raises only its first failure, which usually caused the others.

    A cancellation from outside takes precedence over any failure.
    """
    task = asyncio.current_task()
    assert task is not None
    cancellations = task.cancelling()
    try:
        async with _Group() as group:
            yield group
            # Before Python 3.13, a failure while the group itself waits leaves this task marked
            # as cancelled for good.
            while group.running:
                await asyncio.wait(group.running)
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        if task.cancelling() > cancellations:
            raise asyncio.CancelledError from first
        raise first from first.__cause__


async def together(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    async with task_group() as group:
        tasks = [group.create_task(call) for call in calls]
    return [task.result() for task in tasks]


async def until(condition: Callable[[], object], pause: float = 0.02) -> None:
    while not condition():
        await asyncio.sleep(pause)
