import asyncio

import pytest

from quartet.concurrency import together


async def fail():
    await asyncio.sleep(0)
    raise ValueError


async def test_a_failure_does_not_leave_its_caller_marked_as_cancelled():
    with pytest.raises(ValueError):
        await together([fail(), asyncio.sleep(100)])
    assert not asyncio.current_task().cancelling()


async def test_a_cancellation_is_not_lost_in_a_failure():
    async def cancel_and_fail():
        task.cancel()
        raise ValueError

    task = asyncio.create_task(together([cancel_and_fail()]))
    await asyncio.wait([task])
    assert task.cancelled()
