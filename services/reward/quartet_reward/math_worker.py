"""The `math` rule's worker."""

import json
import logging
import resource
import signal
import sys

from quartet.errors import summary

_MEMORY_BYTES = 2 << 30
_ORPHAN_SECONDS = 60


def main() -> None:
    from math_verify import parse, verify

    def grade(answers: list[str], response: str) -> float | str:
        golds = [
            parse(f"\\boxed{{{answer.strip('$')}}}", parsing_timeout=None) for answer in answers
        ]
        if not all(golds):
            return "the label cannot be read as mathematics"
        given = parse(response, parsing_timeout=None)
        return float(any(verify(gold, given, timeout_seconds=None) for gold in golds))

    logging.disable(logging.WARNING)
    grade(["1"], "1")
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    print("ready", flush=True)
    for line in sys.stdin:
        # If the service dies meanwhile, nothing else would end an endless calculation.
        signal.alarm(_ORPHAN_SECONDS)
        try:
            result = grade(**json.loads(line))
        except Exception as error:
            result = summary(error)
        signal.alarm(0)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
