"""How a setting names a run or a checkpoint: `RUN`, `RUN@STEP` or `RUN/checkpoints/step-N`."""

import re
from dataclasses import dataclass
from typing import Self

from quartet.errors import InputError

_WITH_STEP = re.compile(r"(.+?)/*(?:@|/checkpoints/step-)([0-9]{1,12})/*", re.DOTALL)


def is_url(text: str) -> bool:
    """Returns whether it names a place in an object store. A web address is none."""
    return "://" in text and not text.lower().startswith(("http://", "https://"))


def store_url(text: str, key: str) -> str:
    """The error does not repeat the URL, since it may hold a key."""
    if not is_url(text) or re.search(r"[?#]|::|://[^/]*:[^/]*@|://[^/@]*:[^/]*[^/0-9]", text):
        raise InputError(
            f"{key} should be a plain URL such as s3://bucket/runs/mine; give credentials and a "
            "server's address in the environment, as docs/object-store.md says"
        )
    return text.rstrip("/")


@dataclass(frozen=True)
class RunName:
    run: str  # This is a folder, or the URL of a run's store.
    step: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := _WITH_STEP.fullmatch(text):
            return cls(match[1], int(match[2]))
        return cls(text.rstrip("/") or text)

    def __str__(self) -> str:
        return self.run if self.step is None else f"{self.run}@{self.step}"
