import contextlib
import string
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import free_port, quartet

pytestmark = pytest.mark.deploy
EXAMPLES = Path(__file__).parents[2] / "examples/reward_services"


@pytest.mark.parametrize("example", ["function", "grpc", "http", "node"])
def test_an_example_keeps_the_contract_and_trains(run, request, example):
    address = f"127.0.0.1:{free_port()}"
    function = f"--function={EXAMPLES}/python/reward.py:variety"
    command = {
        "function": lambda: ["quartet", "serve", "reward", "--listen", address, function],
        "grpc": lambda: [sys.executable, EXAMPLES / "python/grpc_server.py", address],
        "http": lambda: [sys.executable, EXAMPLES / "python/http_server.py", address],
        "node": lambda: ["node", request.getfixturevalue("node_example") / "server.js", address],
    }[example]()
    kind, target = (
        ("url", f"http://{address}/get_reward") if example == "http" else ("address", address)
    )
    run.environment |= {"REWARD_TOKEN": "theirs", "PROTOS": str(EXAMPLES.parents[1] / "protos")}
    with contextlib.ExitStack() as stack:
        environment = run.environment | {"QUARTET_TOKEN": "theirs"}
        server = stack.enter_context(
            subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
        )
        stack.callback(server.kill)
        run.train(f"rewards=[{{{kind}='{target}', token_env='REWARD_TOKEN'}}]")
        quartet("check-reward", target, "--token-env=REWARD_TOKEN", env=run.environment)
        if example in ("function", "node"):
            assert "UNAUTHENTICATED" in quartet("check-reward", target, status=1)
    # Over HTTP, a response has its end token.
    endings = ("", "</s>", "<end>") if example == "http" else ("",)
    for sample in run.samples:
        texts = [(sample["response"] + ending).lower() for ending in endings]
        assert sample["reward"] in [len(set(t) & set(string.ascii_lowercase)) / 26 for t in texts]
