import psutil
import pytest

from tests.support.runs import Run, alive, wait_until

pytestmark = pytest.mark.vllm


def test_auto_takes_vllm_and_two_ranks_teach_it_over_the_collective(tmp_path, tiny):
    run = Run(tmp_path, tiny())
    process = run.start(
        "rollout.engine=auto", "train.ranks=2", "weights.transport=collective", "train.steps=30"
    )
    run.wait_for_step(process, 1)
    children = psutil.Process(process.pid).children(recursive=True)
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert "engine   vllm\n" in stdout
    assert run.gain > 0.15
    assert run.gap < 1e-3
    wait_until(lambda: not alive(children), 10)


def test_the_cause_of_a_failed_start_reaches_the_terminal(tmp_path, tiny):
    too_small = "rollout.engine_args={kv_cache_memory_bytes=1024}"
    run = Run(tmp_path, tiny()).train("rollout.engine=vllm", too_small, status=1)
    assert "vLLM did not start: ValueError: No available memory for the cache" in run.stderr
    assert "rollout.gpu_memory_fraction" in run.stderr
