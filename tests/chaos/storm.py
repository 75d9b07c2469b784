"""A seeded schedule of faults against one run, each aimed at a phase of a step."""

import contextlib
import random
import re
import resource
import signal
import threading
import time
from collections import Counter

import psutil

from tests.support.runs import PROMPTS, Run, function, timeless, wait_until

PHASES = ["waiting", "training", "syncing", "saving", "writing", "evaluating"]
SILENCE = 2
# A step's pause in the scorer, which leaves the cores to services that are starting again.
PACE = "0.2"
HANG_SECONDS = 150


class Storm:
    def __init__(self, home, model, site, settings, disk=None):
        """`disk` is a small file system that `home` lies on."""
        home.mkdir(exist_ok=True)
        self._mood = (disk or home).parent / f"{home.name}.mood"
        self._set_mood(PACE)
        fields = {"label": str(self._mood), "chosen": " abc", "rejected": " 123"}
        rows = [row | fields for row in PROMPTS]
        self._settings = [
            f"rewards=[{function('moody')}]",
            f"services.silence={SILENCE}",
            "train.checkpoint_every=2",
            "data.eval=prompts.jsonl",
            "eval.every=3",
            *settings,
        ]
        self._site, self._disk, self._home = site, disk, home
        self.run, self.calm = (
            Run(home / name, model, site.services, rows) for name in ("stormy", "calm")
        )
        site.adopt(self.calm)
        site.adopt(self.run)
        self._output = self._mood.with_suffix(".out")
        self._timers, self._excused, self._furthest = [], False, 0
        self.tally = Counter()  # by fault, victim and the phase that was last seen before it

    @property
    def said(self):
        return self._output.read_text()

    def _set_mood(self, text):
        self._mood.write_text(text)

    def _start(self, steps=1_000_000):
        with self._output.open("a") as output:
            self._said = output.tell()
            self._process = self.run.start(
                *self._settings, f"train.steps={steps}", stdout=output, stderr=output
            )
        self._excused = False

    def _tend(self):
        """Only a signal or a full disk may end the command."""
        self._site.tend()
        if self._process.poll() is not None:
            said = self.said[self._said :]
            assert self._excused or re.search("disk.* is full", said[-500:]), said[-3000:]
            assert "Traceback" not in said, said[-3000:]
            self._start()

    def _wait(self, condition, pause=0.05):
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            self._tend()
            assert time.monotonic() < deadline, f"it hangs:\n{self.said[-3000:]}"
            time.sleep(pause)

    def _advance(self):
        self._wait(lambda: not any(timer.is_alive() for timer in self._timers))
        self._furthest = max(self._furthest, self.run.step)
        self._wait(lambda: self.run.step > self._furthest)

    def _phase(self):
        with (self.run.dir / "logs/coordinator.log").open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - 300))
            found = re.findall(rb"step \d+: (\w+)", log.read())
        return found[-1].decode() if found else "recovering"

    def _aim(self, phase):
        """A checkpoint is written in the background, under the next step's first phase."""
        writing = lambda: any(self.run.dir.glob("checkpoints/.saving-*"))  # noqa: E731
        self._wait(writing if phase == "writing" else lambda: self._phase() == phase, 0.001)

    def _later(self, seconds, undo):
        def safely():
            with contextlib.suppress(psutil.NoSuchProcess):
                undo()

        self._timers.append(timer := threading.Timer(seconds, safely))
        timer.start()

    def _victim(self, role, dice):
        if role == "coordinator":
            self._wait(lambda: self._process.poll() is None)
            return psutil.Process(self._process.pid)
        self._wait(lambda: self._site.processes(role))
        found = self._site.processes(role)
        return found[int(dice.random() * len(found))]

    def _prepare(self, fault, role, dice):
        """What strikes. Silences are shorter than the run puts up with, or longer."""
        seconds = dice.choice([0.5, SILENCE + 1.5, SILENCE + 1.5])
        if role in ("trainer", "critic", "rank") and dice.random() < 0.15:
            seconds = 10 * SILENCE + 2
        if fault in ("slow scorer", "failing scorer"):
            mood, seconds = ("1.5", 1) if fault == "slow scorer" else ("-1", 0.45)
            return lambda: (
                self._set_mood(mood),
                self._later(seconds, lambda: self._set_mood(PACE)),
            )
        if fault == "full disk":
            return self._fill_disk
        if fault == "partition":
            host = dice.choice(self._site.hosts(role))
            return lambda: (host.plug("down"), self._later(seconds, lambda: host.plug("up")))
        victim = self._victim(role, dice)
        if fault == "failing writes":
            limit = lambda size: victim.rlimit(resource.RLIMIT_FSIZE, (size, -1))  # noqa: E731

            def lift():
                # On a busy machine, the next save may be many seconds away.
                with contextlib.suppress(AssertionError):
                    wait_until(lambda: "was not written" in self.said, 60)
                limit(-1)

            return lambda: (limit(1 << 16), self._later(0, lift))
        if fault == "SIGSTOP":
            return lambda: (victim.suspend(), self._later(seconds, victim.resume))

        def send():
            self._excused |= role == "coordinator"
            victim.send_signal(getattr(signal, fault))

        return send

    def _fill_disk(self):
        filler, stop = self._disk / f"filler-{len(self._timers)}", time.monotonic() + 1.5

        def fill():
            # Again and again, since a failed save gives its room back.
            with filler.open("wb", buffering=0) as file:
                while time.monotonic() < stop:
                    try:
                        file.write(bytes(1 << 22))
                    except OSError:
                        time.sleep(0.002)
            filler.unlink()

        self._later(0, fill)

    def schedule(self, count, seed):
        dice, site = random.Random(seed), self._site
        phases = [
            phase
            for phase in PHASES
            if "rollout" in site.roles or phase not in ("waiting", "syncing")
        ]
        victims = [*site.roles, *{"rollout"} & {*site.roles}, "coordinator"]
        faults = {"SIGKILL": 6, "SIGSTOP": 5, "SIGTERM": 1}
        faults |= {"slow scorer": 1, "failing scorer": 1} if "rollout" in site.roles else {}
        faults |= {"partition": 5} if site.partitions else {}
        faults |= {"full disk": 2} if self._disk else {}
        for _ in range(count):
            (fault,) = dice.choices(list(faults), list(faults.values()))
            role = dice.choice(victims) if fault.startswith(("SIG", "part")) else ""
            # Some strike while the run is still getting over the one before.
            yield fault, role, dice.choice([*phases, *phases, "recovering", "recovering"])

    def weather(self, schedule, seed=0):
        self._start()
        try:
            for number, (fault, role, phase) in enumerate(schedule):
                if phase != "recovering" or not number:
                    self._advance()
                strike = self._prepare(fault, role, random.Random(f"{seed}/{number}"))
                self._aim(phase) if phase != "recovering" else time.sleep(0.3)
                with contextlib.suppress(psutil.NoSuchProcess):
                    strike()
                    self.tally[fault, role, phase] += 1
                print(
                    f"{time.strftime('%X')} step {self.run.step}: {fault} {role} while {phase}",
                    flush=True,
                )
            self._advance()
            self._process.terminate()
            assert self._process.wait(HANG_SECONDS) == 1
            assert "Saved step" in self.said[-400:], self.said[-400:]
            self._set_mood("0")
            # Whole epochs.
            self.steps = (self.run.step // len(PROMPTS) + 2) * len(PROMPTS)
            self._site.tend()
            self._start(self.steps)
            self._aim("exporting")
            self._prepare("SIGKILL", "trainer", random.Random(0))()
            self.tally["SIGKILL", "trainer", "exporting"] += 1
            wait_until(lambda: self._site.tend() or self._process.poll() is not None, HANG_SECONDS)
            assert self._process.returncode == 0, self.said[-3000:]
        finally:
            self._process.kill()
            self._process.wait()
        wait_until(lambda: not self._site.leftovers(), 20)

    def assert_each_prompt_once_an_epoch(self):
        assert [row["step"] for row in self.run.metrics] == list(range(1, self.steps + 1))
        groups = [row["prompt_id"] for row in self.run.samples[::8]]
        assert len(groups) == 3 * self.steps
        for start in range(0, len(groups), len(PROMPTS)):
            assert len(set(groups[start : start + len(PROMPTS)])) == len(PROMPTS)
        index = self.run.dir / f"checkpoints/step-{self.steps:08}/trainer/index.json"
        assert f'"applied_updates": {self.steps},' in index.read_text()
        # The newest two, and the best.
        assert len(list((self.run.dir / "checkpoints").iterdir())) in (2, 3)

    def assert_same_as_a_calm_run(self):
        self.calm.train(
            *self._settings,
            f"train.steps={self.steps}",
            "train.checkpoint_every=1000",
            "services.silence=30",
        )
        assert timeless(self.run.metrics) == timeless(self.calm.metrics)
        assert self.run.samples == self.calm.samples
        assert self.run.weights == self.calm.weights
