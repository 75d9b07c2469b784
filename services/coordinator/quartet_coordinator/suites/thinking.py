"""Separating a reasoning model's answer from the thinking that comes before it."""

_OPEN, _CLOSE = "<think>", "</think>"


def without_thinking(response: str, prompt: str = "") -> str:
    """The text after the thinking, which is empty if the thinking never ends.

    Some chat templates open the thinking themselves, at the end of the rendered `prompt`. Tags
    that an answer only mentions are kept.
    """
    before, closed, after = response.partition(_CLOSE)
    is_open = response.lstrip().startswith(_OPEN) or prompt.rstrip().endswith(_OPEN)
    # Where the prompt is unknown, as in a file of answers, only the closing tag shows it.
    if is_open or (closed and _OPEN not in before):
        answer = after.lstrip()
        while answer.startswith(_OPEN):
            answer = answer.partition(_CLOSE)[2].lstrip()
        return answer
    return response
