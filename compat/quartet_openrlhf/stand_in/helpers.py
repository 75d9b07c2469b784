"""`openrlhf.utils`, with its `math_utils` and `logging_utils`."""

import asyncio
import functools
import json
import logging
import re
import threading
from typing import Any

init_logger = logging.getLogger
_STARTING = threading.Lock()


def extract_boxed_answer(solution: str) -> str | None:
    r"""Returns the content of the last `\boxed{}`, or None if its braces do not close."""
    _, box, rest = solution.rpartition("\\boxed")
    if not (box and rest.startswith("{")):
        return None
    depth = 0
    for brace in re.finditer("[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[1 : brace.start()]
    return None


@functools.cache
def _grader() -> tuple[Any, asyncio.AbstractEventLoop]:
    from quartet_reward.rules import Math

    rule, loop = Math(), asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="grader", daemon=True).start()
    return rule, loop


def grade_answer(given_answer: object, ground_truth: object) -> bool:
    """Grades by the `math` rule, in killable processes. An ungradable answer counts as wrong."""
    from quartet.v1.reward_pb2 import Sample

    if given_answer is None or ground_truth is None:
        return False
    given, truth = str(given_answer), str(ground_truth)
    if given.split() and "".join(given.split()) == "".join(truth.split()):
        return True
    with _STARTING:
        rule, loop = _grader()
    sample = Sample(response=f"\\boxed{{{given}}}", label_json=json.dumps(truth))
    (outcome,) = asyncio.run_coroutine_threadsafe(rule.score([sample]), loop).result()
    return bool(getattr(outcome, "reward", 0))
