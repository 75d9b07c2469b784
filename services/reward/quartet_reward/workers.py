"""Graders in processes that can be killed, since a response such as 9^9^9^9 never finishes."""

import asyncio
import contextlib
import json
import os
import sys
from asyncio.subprocess import PIPE, Process

from quartet_reward.fairness import FairQueue
from quartet_reward.scorer import Failure, Score

SECONDS = 5
_START_SECONDS = 120
_MOST_WORKERS = 16


class KillableWorkers:
    """A worker writes a line when ready, then a reward or an error for each line it reads."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._idle: list[Process] = []
        self._places = FairQueue(min(_MOST_WORKERS, len(os.sched_getaffinity(0))))

    async def score(self, task: object) -> Score | Failure:
        async with self._places.turn():
            worker = self._idle.pop() if self._idle else None
            try:
                if worker is None:
                    command = [sys.executable, "-P", "-m", self._module]
                    worker = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
                    await _read(worker, _START_SECONDS)
                assert worker.stdin is not None
                worker.stdin.write(json.dumps(task).encode() + b"\n")
                answer = json.loads(await _read(worker, SECONDS))
                self._idle.append(worker)
                worker = None
            except TimeoutError:
                return Failure(f"the grader took more than {SECONDS} s")
            except EOFError:
                return Failure("the grader died, perhaps at its limit of memory")
            finally:
                if worker is not None:
                    with contextlib.suppress(ProcessLookupError):
                        worker.kill()
        return Failure(answer) if isinstance(answer, str) else Score(answer)


async def _read(worker: Process, seconds: float) -> bytes:
    assert worker.stdout is not None
    return await asyncio.wait_for(worker.stdout.readuntil(), seconds)
