"""A proxy in front of an S3 server: `gate.py PORT SERVER_PORT FOLDER`. Files in FOLDER steer it.

While `closed` exists, it drops every connection. While `stall` exists, it passes on only the start
of an upload whose request holds that file's text, and then creates `stalled`.
"""

import asyncio
import contextlib
import sys
from pathlib import Path

PORT, SERVER_PORT, FOLDER = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])


def is_to_stall(data):
    with contextlib.suppress(FileNotFoundError):
        return data.startswith(b"PUT ") and (FOLDER / "stall").read_bytes() in data[:300]
    return False


async def forward(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while (data := await reader.read(4096)) and not (FOLDER / "closed").exists():
            writer.write(data)
            if is_to_stall(data):
                writer.write(await reader.read(4096))
                (FOLDER / "stalled").touch()
                await reader.read()
                return
            await writer.drain()


async def connect(reader, writer):
    answers, requests = await asyncio.open_connection("127.0.0.1", SERVER_PORT)
    await asyncio.gather(forward(reader, requests), forward(answers, writer))


async def main():
    await (await asyncio.start_server(connect, "127.0.0.1", PORT)).serve_forever()


asyncio.run(main())
