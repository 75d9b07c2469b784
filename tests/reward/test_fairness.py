import asyncio
from collections import Counter

import pytest

from quartet_reward import fairness
from quartet_reward.fairness import FairQueue, caller


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def served(monkeypatch):
    """From each run's priority, seconds a call and calls, to the runs in the order of service."""
    monkeypatch.setattr(fairness, "time", clock := Clock())

    async def serve(runs, places=1):
        queue, order = FairQueue(places), []

        async def call(name, priority, seconds):
            caller.set((name, priority))
            async with queue.turn():
                await asyncio.sleep(0)
                clock.now += seconds
                order.append(name)

        calls = [
            call(name, *arguments)
            for name, (*arguments, count) in runs.items()
            for _ in range(count)
        ]
        await asyncio.gather(*calls)
        return order

    return serve


@pytest.mark.parametrize("places", [1, 8])
async def test_a_small_run_does_not_wait_behind_a_large_one(served, places):
    order = await served({"large": (10, 1, 1000), "small": (10, 1, 5)}, places)
    assert Counter(order[: 10 + 2 * places])["small"] == 5


async def test_time_is_divided_by_priority_and_not_by_calls(served):
    order = await served({"heavy": (10, 4, 300), "light": (10, 1, 300), "urgent": (30, 1, 300)})
    assert Counter(order[:170]) == pytest.approx({"heavy": 10, "light": 40, "urgent": 120}, abs=2)


async def test_a_cancelled_call_gives_its_place_back():
    queue = FairQueue(1)

    async def call(seconds):
        async with queue.turn():
            await asyncio.sleep(seconds)

    tasks = [asyncio.create_task(call(100)) for _ in range(3)]
    await asyncio.sleep(0)
    for task in tasks:
        task.cancel()
    await asyncio.wait_for(call(0), 5)
    assert all(task.cancelled() for task in tasks)
