"""`activity.json`, which says for how long each role's services were up, and were busy."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator

from quartet.files import write_durably
from quartet.v1.info_pb2 import Activity
from quartet_coordinator.cluster.status import RunStatus
from quartet_coordinator.storage.folder import RunFolder

_EVERY_SECONDS = 15


def read_activity(folder: RunFolder) -> dict[str, dict[str, float]]:
    try:
        return dict(json.loads(folder.activity.read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


@contextlib.asynccontextmanager
async def noting_activity(status: RunStatus, folder: RunFolder) -> AsyncIterator[None]:
    totals, seen = read_activity(folder), dict[str, Activity]()

    async def record() -> None:
        for replica in await status.replicas():
            if replica.HasField("now"):
                before, now = seen.get(replica.now.instance, replica.before), replica.now.activity
                seen[replica.now.instance] = now
                total = totals.setdefault(replica.role, {"seconds": 0, "busy": 0})
                total["seconds"] += now.uptime - before.uptime
                total["busy"] += now.busy - before.busy
        with contextlib.suppress(OSError):
            write_durably(folder.activity, json.dumps(totals).encode())

    async def record_periodically() -> None:
        while True:
            await asyncio.sleep(_EVERY_SECONDS)
            await record()

    task = asyncio.create_task(record_periodically())
    try:
        yield
    finally:
        task.cancel()
    await record()
