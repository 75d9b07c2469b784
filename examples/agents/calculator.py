"""Arithmetic that is too hard for the model without its calculator."""

import operator
import re

import quartet

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculator(expression: str) -> int:
    """Work out an expression such as 12 * 34."""
    found = re.fullmatch(r"(\d{1,12}) ?([-+*]) ?(\d{1,12})", expression.strip())
    if not found:
        raise ValueError("give two whole numbers, with +, - or * between them")
    return OPERATIONS[found[2]](int(found[1]), int(found[3]))


# A model this small has to be shown a call once.
CALL = {"name": "calculator", "arguments": {"expression": "58 * 71"}}
DEMONSTRATION = [
    {"role": "user", "content": "What is 58 * 71?"},
    {"role": "assistant", "tool_calls": [{"id": "call00001", "function": CALL}]},
    {"role": "tool", "tool_call_id": "call00001", "content": "4118"},
    {"role": "assistant", "content": "It is 4118."},
]


async def play(episode: quartet.Episode, shown: list[dict] = DEMONSTRATION) -> None:
    chat = episode.chat(tools=[calculator])
    answer = await chat.send([*shown, *episode.messages])
    chat.reward = float(re.findall(r"-?\d+", answer)[-1:] == [str(episode.label)])
    results = [
        message["content"] for message in chat.messages[len(shown) :] if message["role"] == "tool"
    ]
    episode.log(well_formed=float(bool(results) and results[0].lstrip("-").isdecimal()))


async def play_unaided(episode: quartet.Episode) -> None:
    """For a model that has been trained to make calls."""
    await play(episode, shown=[])
