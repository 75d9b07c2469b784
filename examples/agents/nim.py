"""Self-play. Two players take 1 to 3 things from a pile in turn, and whoever takes the last wins.

One of the two always wins, so progress shows only on held-out rows, against the starting model.
"""

import re

import quartet


async def play(episode: quartet.Episode) -> None:
    models = ["policy", "start" if episode.held_out else "policy"]
    episode.random.shuffle(models)
    players = [episode.chat("first", model=models[0]), episode.chat("second", model=models[1])]
    left, turn = episode.label, 0
    while True:
        player, other = players[turn % 2], players[1 - turn % 2]
        question = f"There are {left} left. Do you take 1, 2 or 3?"
        answer = await player.send(f"{episode.prompt} {question}" if turn < 2 else question)
        found = re.search(r"\d+", answer)
        legal = bool(found) and 1 <= int(found[0]) <= min(3, left)
        left -= int(found[0]) if legal else 0
        if not (legal and left):
            # An illegal move loses.
            player.reward, other.reward = float(legal), float(not legal)
            episode.log(played_out=legal)
            return
        turn += 1
