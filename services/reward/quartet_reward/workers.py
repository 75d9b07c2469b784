"""The worker processes of one Python file, which all its scoring functions share."""

import asyncio
import logging
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from quartet.errors import InputError
from quartet.functions import FunctionFile
from quartet.host_memory import host_memory
from quartet_reward.usage import MEMORY_BUDGET, MOST_WORKERS, cores
from quartet_reward.worker_process import WorkerFactory, WorkerProcess

log = logging.getLogger(__name__)


def _kill_all(factory: WorkerFactory, workers: set[WorkerProcess]) -> None:
    for worker in list(workers):
        worker.kill()
    factory.close()


class WorkerPool:
    """Starts workers as they are needed, as far as their memory allows.

    The processes end when the pool is no longer referred to.
    """

    def __init__(self, file: FunctionFile, names: Sequence[str], size: int = 0) -> None:
        """Waits until the file is imported. With a `size`, memory does not limit the workers."""
        self._path, self._size = file.path, size
        self._most_startable = size or MOST_WORKERS
        self._factory = WorkerFactory(file, names)
        # A process dies with the thread that started it, and these last as long as the pool.
        self._threads = ThreadPoolExecutor(cores(), "workers")
        self._workers: set[WorkerProcess] = set()
        weakref.finalize(self, _kill_all, self._factory, self._workers)
        self._first: WorkerProcess | None = self._threads.submit(self._factory.start).result()
        self._workers.add(self._first)
        self.functions = self._factory.functions
        self._budget = min(MEMORY_BUDGET, host_memory().available // 4)
        self._last_killed: WorkerProcess | None = None
        self._idle: list[WorkerProcess] = []
        self._waiting: deque[asyncio.Future[WorkerProcess]] = deque()
        self._starting: set[asyncio.Task[None]] = set()

    def _largest(self) -> WorkerProcess | None:
        measured = (worker for worker in self._workers if worker.is_measured)
        return max(measured, key=lambda w: (w.holds_gpu, w.memory), default=self._last_killed)

    @property
    def limit(self) -> int:
        """Returns how many workers fit, going by the largest. It is 1 until a call has ended."""
        if self._size:
            return self._most_startable
        if (largest := self._largest()) is None or largest.holds_gpu:
            return 1
        return min(
            self._most_startable, MOST_WORKERS, max(1, self._budget // max(1, largest.memory))
        )

    async def acquire(self) -> WorkerProcess:
        """Returns a worker for the caller alone, or raises InputError if none can start."""
        if first := self._first:
            self._first = None
            self._track(asyncio.create_task(self._add(first)))
        while self._idle:
            if (worker := self._idle.pop()).is_usable:
                return worker
            self._kill(worker)
        waiter: asyncio.Future[WorkerProcess] = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        self._start_workers()
        try:
            return await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and not waiter.exception():
                self.release(waiter.result())
            raise

    def release(self, worker: WorkerProcess) -> None:
        if not worker.is_usable or (
            len(self._workers) > self.limit and worker is not self._largest()
        ):
            self._kill(worker)
        elif waiter := self._next_waiter():
            waiter.set_result(worker)
        else:
            self._idle.append(worker)
        self._start_workers()

    def _next_waiter(self) -> asyncio.Future[WorkerProcess] | None:
        while self._waiting:
            if not (waiter := self._waiting.popleft()).done():
                return waiter
        return None

    def _kill(self, worker: WorkerProcess) -> None:
        self._workers.discard(worker)
        self._last_killed = worker if worker.is_measured else self._last_killed
        worker.kill()

    def _track(self, task: asyncio.Task[None]) -> None:
        def forget(_: object) -> None:
            self._starting.discard(task)
            self._start_workers()

        self._starting.add(task)
        task.add_done_callback(forget)

    def _start_workers(self) -> None:
        """Starts workers for the waiters, at most one for each core, since the need may pass."""
        while (
            len(self._starting) < len(self._waiting)
            and len(self._starting) < cores()
            and len(self._starting) + len(self._workers) < self.limit
        ):
            self._track(asyncio.create_task(self._start()))

    async def _start(self) -> None:
        try:
            worker = await asyncio.wrap_future(self._threads.submit(self._factory.start))
        except InputError as error:
            if self._workers:
                # This happens if the file binds a port, which only one process can do.
                self._most_startable = len(self._workers)
                log.warning("%s stays at %d workers: %s", self._path, len(self._workers), error)
            while not self._workers and (waiter := self._next_waiter()):
                waiter.set_exception(error)
            return
        self._workers.add(worker)
        await self._add(worker)

    async def _add(self, worker: WorkerProcess) -> None:
        await worker.connect()
        self.release(worker)


_pools: weakref.WeakValueDictionary[object, WorkerPool] = weakref.WeakValueDictionary()


def shared_pool(file: FunctionFile, names: Sequence[str], size: int) -> WorkerPool:
    """Returns the file's pool. Its functions share it, so their model is loaded only once."""
    key = file.path, file.source, tuple(names), size
    if (pool := _pools.get(key)) is None:
        pool = _pools[key] = WorkerPool(file, names, size)
    return pool
