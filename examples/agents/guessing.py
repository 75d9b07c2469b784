"""Finding a number from hints, which takes remembering them."""

import re

import quartet

TRIES = 4


async def play(episode: quartet.Episode) -> None:
    chat, secret, tried = episode.chat(), episode.random.randint(*episode.label), set()
    message, chat.reward = episode.prompt, 0.0
    for _ in range(TRIES):
        found = re.search(r"\d{1,9}", await chat.send(message))
        guess = int(found[0]) if found else None
        if guess == secret:
            chat.reward = 1.0
            break
        if guess is None or guess in tried:
            chat.reward_turn(-0.2)
        tried.add(guess)
        hint = "Give a number" if guess is None else "Higher" if secret > guess else "Lower"
        message = f"{hint}. Guess again."
    episode.log(found=chat.reward)
