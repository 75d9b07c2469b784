"""Code that has to pass unit tests, with a second try after the first failure."""

import json
import re

import quartet
from quartet import sandbox

sandbox.check()


async def failure(code: str, name: str, cases: list) -> str | None:
    """The expected results stay outside, where the code can neither read nor skip them."""
    calls = (
        f"\nimport json\nprint()\nprint(json.dumps([{name}(*a) for a in {[a for a, _ in cases]}]))"
    )
    outcome = await sandbox.run_python(code + calls, seconds=2)
    last = outcome.output.strip().rpartition("\n")[2][:200]
    if outcome.status is None:
        return "It did not end."
    if outcome.status or last != json.dumps([expected for _, expected in cases]):
        return f"The tests failed with: {last}"
    return None


async def play(episode: quartet.Episode) -> None:
    chat, message = episode.chat(), episode.prompt
    for reward in (1.0, 0.5):
        answer = await chat.send(message)
        block = re.search(r"```\w*\n(.*?)(```|\Z)", answer, re.DOTALL)
        if not (message := await failure(block[1] if block else answer, **episode.label)):
            chat.reward = reward
            return
    chat.reward = 0.0
