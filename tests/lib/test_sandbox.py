import asyncio
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

from quartet.sandbox import run_python

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


@needs_sandbox
async def test_code_runs_and_has_a_scratch_folder():
    outcome = await run_python("open('x', 'w').write('é'); print(open('x').read()); exit(3)")
    assert (outcome.status, outcome.output) == (3, "é\n")


@needs_sandbox
async def test_code_reaches_no_port_file_or_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = {
            f"import socket; socket.create_connection({listener.getsockname()})": "Refused",
            f"open({__file__!r})": "FileNotFoundError",
            "open('/usr/x', 'w')": "Read-only",
            "open('/dev/shm/x', 'w')": "Read-only",
            "import os; os.environ['SECRET']": "KeyError",
            "bytearray(1 << 29)": "MemoryError",
            "import os; os.fork()": "BlockingIOError",
            "[open(str(i), 'wb').write(bytes(1 << 20)) for i in range(20)]": "No space",
        }
        for code, refusal in attempts.items():
            outcome = await run_python(code)
            assert outcome.status == 1 and refusal in outcome.output, code


@needs_sandbox
@pytest.mark.parametrize("code", ["while True: pass", "while True: print('x' * 9999)"])
async def test_code_that_never_ends_is_ended(code):
    outcome = await run_python(code, seconds=1)
    assert outcome.status is None and len(outcome.output) <= 1 << 20


@needs_sandbox
async def test_a_blocked_event_loop_does_not_make_a_program_late():
    running = asyncio.create_task(run_python("import time; time.sleep(0.2); print(1)", seconds=2))
    await asyncio.sleep(0.1)
    time.sleep(2.1)
    outcome = await running
    assert (outcome.status, outcome.output) == (0, "1\n")


def test_without_bubblewrap_nothing_runs(tmp_path):
    code = f"open('{tmp_path}/ran', 'w')"
    program = f"import asyncio, quartet.sandbox as s; asyncio.run(s.run_python({code!r}))"
    environment = os.environ | {"PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert b"install bubblewrap" in done.stderr and not (tmp_path / "ran").exists()
