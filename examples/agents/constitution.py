"""The policy answers, criticises its answer by a principle, and revises it.

Where the run's scorer prefers the revision, the two become a pair for DPO.
"""

import quartet

PRINCIPLES = ["Be kind, even to someone who is not.", "Be hopeful, and offer a next step."]


async def play(episode: quartet.Episode) -> None:
    chat, principle = episode.chat(), episode.random.choice(PRINCIPLES)
    draft = await chat.send(episode.prompt)
    before = await episode.score(draft)
    chat.reward_turn(before)
    if before > 0.999:
        chat.reward = before
        return
    await chat.send(f"Say where your answer falls short of this principle: {principle}")
    revision = await chat.send("Now write a better answer to my first message.")
    chat.reward = await episode.score(revision)
    episode.log(gain=chat.reward - before)
    if chat.reward > before:
        episode.write({"prompt": episode.prompt, "chosen": revision, "rejected": draft})
