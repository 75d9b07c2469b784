"""A user's Python function as a scorer. It runs in worker processes, which can be killed."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from quartet.errors import InputError
from quartet.functions import FunctionFile
from quartet.rewards.inputs import groups_of, packed
from quartet.v1 import reward_pb2
from quartet_reward.fairness import FairQueue
from quartet_reward.scorer import Failure, Score, sample_timeout
from quartet_reward.usage import TRIVIAL_SECONDS, CallCost, cores, overload
from quartet_reward.worker_process import WorkerDied, WorkerProcess
from quartet_reward.workers import shared_pool

log = logging.getLogger(__name__)

_MOST_ASYNC_CALLS = 1024


class FunctionScorer:
    """A plain function has a worker to itself for each call. An async one shares one worker.

    A call is for one sample, or for one group if the function takes batches. Its time starts when
    a worker gets it, so waiting behind other calls does not count.
    """

    def __init__(self, file: FunctionFile, siblings: Sequence[str] = (), workers: int = 0) -> None:
        """`siblings` names the file's other scoring functions. With 0 `workers`, it adapts."""
        self._name, self._is_automatic = file.name, not workers
        self._pool = shared_pool(file, sorted({file.name, *siblings}), workers)
        description = self._pool.functions[file.name]
        if "error" in description:
            raise InputError(description["error"])
        self._is_batched, self._is_async = description["batched"], description["is_async"]
        self.signature = reward_pb2.Signature(
            inputs=description["inputs"], columns=description["columns"]
        )
        self._cost = CallCost()
        # The first call runs alone, since it may load a model and so show how many workers fit.
        self._turns = FairQueue(workers or 1)
        self._async_turns = FairQueue(_MOST_ASYNC_CALLS)
        self._async_worker: WorkerProcess | None = None
        self._finding_async_worker = asyncio.Lock()

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        calls = groups_of(samples) if self._is_batched else [[sample] for sample in samples]
        timeout = sample_timeout.get()
        results = await asyncio.gather(*(self._score_call(call, timeout) for call in calls))
        return list(itertools.chain(*results))

    async def score_one(self, sample: reward_pb2.Sample, timeout: float) -> Score | Failure:
        return (await self._score_call([sample], timeout))[0]

    async def _score_call(
        self, samples: Sequence[reward_pb2.Sample], timeout: float
    ) -> Sequence[Score | Failure]:
        try:
            reply = await self._call(samples, timeout)
        except TimeoutError:
            reply = {"error": f"no answer within its timeout of {timeout:g} s"}
        except WorkerDied:
            reply = {"error": "its process died; the reward service's log may say why"}
        except InputError as error:
            reply = {"error": str(error)}
        if "error" in reply:
            log.error("%s failed: %s", self._name, reply.get("traceback", reply["error"]))
            return [Failure(reply["error"])] * len(samples)
        return [Score(o.get("reward"), o["details"], o["notes"]) for o in reply["outcomes"]]

    async def _call(
        self, samples: Sequence[reward_pb2.Sample], timeout: float
    ) -> Mapping[str, Any]:
        if self._is_async:
            # Another sample may have blocked or crashed the process, so only a failure in a
            # process of its own counts against this one.
            with contextlib.suppress(TimeoutError, WorkerDied):
                return await self._call_beside_others(samples, timeout)
        return await self._call_alone(samples, timeout)

    def _request(self, samples: Sequence[reward_pb2.Sample]) -> dict[str, object]:
        return {"function": self._name, "samples": packed(samples, self.signature.inputs)}

    async def _call_alone(
        self, samples: Sequence[reward_pb2.Sample], timeout: float
    ) -> Mapping[str, Any]:
        async with self._turns.turn():
            worker = await self._pool.acquire()
            try:
                reply = await worker.call(self._request(samples), timeout)
                self._note_cost(reply.seconds, reply.cpu_seconds, worker.calls_answered == 1)
                return reply.outcome
            except TimeoutError:
                self._note_cost(timeout, worker.measure_stuck_call(), is_first=False)
                raise
            finally:
                self._pool.release(worker)
                if self._is_automatic:
                    self._turns.resize(min(self._pool.limit, self._cost.concurrency(cores())))

    def _note_cost(self, seconds: float, cpu_seconds: float, is_first: bool) -> None:
        # On an overloaded machine, a call also spends time waiting for a core.
        cpu_seconds *= overload() if seconds > TRIVIAL_SECONDS else 1
        self._cost.add(seconds, cpu_seconds, is_first_in_process=is_first)

    async def _call_beside_others(
        self, samples: Sequence[reward_pb2.Sample], timeout: float
    ) -> Mapping[str, Any]:
        async with self._async_turns.turn():
            async with self._finding_async_worker:
                if self._async_worker is None or not self._async_worker.is_usable:
                    self._async_worker = await self._pool.acquire()
                worker = self._async_worker
            try:
                return (await worker.call(self._request(samples), timeout)).outcome
            finally:
                if not worker.is_busy:
                    if worker is self._async_worker:
                        self._async_worker = None
                    self._pool.release(worker)
