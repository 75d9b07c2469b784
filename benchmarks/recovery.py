"""What each failure costs a run with default settings, on a model that costs next to nothing."""

import itertools
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.models import save_model
from tests.support.runs import QUARTET, Run, free_port

SETTINGS = ["train.steps=1000000", "rollout.replicas=2", "train.learning_rate=1e-6"]


def longest_pause(run, action, seconds):
    """Between two steps that are further than the run has been."""
    furthest, marks = run.step, [time.monotonic()]
    action()
    while time.monotonic() < marks[0] + seconds or len(marks) < 10:
        time.sleep(0.02)
        if (step := run.step) > furthest:
            furthest = step
            marks.append(time.monotonic())
    return max(later - earlier for earlier, later in itertools.pairwise(marks))


def main():
    address, logs = (
        f"127.0.0.1:{free_port()}",
        {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL},
    )
    with tempfile.TemporaryDirectory() as name:
        run = Run(Path(name), save_model(Path(name, "model"), "llama"))
        spare = subprocess.Popen(
            [QUARTET, "serve", "rollout", f"--listen={address}"], env=run.environment, **logs
        )
        processes = [spare, run.start(*SETTINGS, **logs)]

        def send(role, number):
            return lambda: psutil.Process(run.services(role)[0]["pid"]).send_signal(number)

        def command(*arguments):
            return lambda: processes.append(subprocess.Popen([QUARTET, *arguments], **logs))

        def restart():
            processes[1].kill()
            processes[1].wait()
            processes[1] = run.start(*SETTINGS, **logs)

        cases = {
            "nothing": (lambda: None, 3),
            "one of two replicas is killed": (send("rollout", signal.SIGKILL), 15),
            "one of two replicas freezes": (send("rollout", signal.SIGSTOP), 22),
            "a replica joins": (command("join", run.dir, "rollout", address), 6),
            "a replica leaves": (command("leave", run.dir, address), 4),
            "the only reward service is killed": (send("reward", signal.SIGKILL), 1),
            "the trainer is killed": (send("trainer", signal.SIGKILL), 1),
            "the coordinator is killed": (restart, 1),
        }
        try:
            run.wait_for_step(processes[1], 60)
            print("\n| event | longest time without a new step, s |\n| --- | --- |")
            for event, (action, seconds) in cases.items():
                print(f"| {event} | {longest_pause(run, action, seconds):.1f} |", flush=True)
        finally:
            for process in processes:
                process.kill()


if __name__ == "__main__":
    main()
