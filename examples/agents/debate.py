"""The policy argues both sides of a motion, and a frozen judge says who won."""

import asyncio
import re

import quartet


async def play(episode: quartet.Episode) -> None:
    sides = ["for", "against"]
    # So that a judge's liking for the first speaker favours neither side.
    episode.random.shuffle(sides)
    a, b = (episode.chat(side, system=f"Argue briefly {side} the motion.") for side in sides)
    opening = await asyncio.gather(a.send(episode.prompt), b.send(episode.prompt))
    closing = await asyncio.gather(
        a.send(f"Rebut this: {opening[1]}"), b.send(f"Rebut this: {opening[0]}")
    )
    speeches = zip("ABAB", [*opening, *closing], strict=True)
    transcript = "\n".join(f"{name}: {speech!r}" for name, speech in speeches)
    question = f"Motion: {episode.prompt}\n{transcript}\nWho argued better, A or B?"
    verdict = await episode.chat(model="judge").send(
        [
            {"role": "user", "content": question},
            {"role": "assistant", "content": "The better argument was made by speaker"},
        ]
    )
    if not (winner := re.search(r"\b[AB]\b", verdict)):
        # This loses the episode. A default would be a reward that no one gave.
        raise RuntimeError(f"the judge named no winner: {verdict!r}")
    a.reward, b.reward = float(winner[0] == "A"), float(winner[0] == "B")
