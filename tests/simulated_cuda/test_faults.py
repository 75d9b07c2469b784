"""Whole runs on a simulated GPU that is broken or restricted."""

import pytest

from tests.support.runs import Run

pytestmark = pytest.mark.simulated


def test_a_fault_of_the_packed_kernel_ends_the_run_with_its_cause(tmp_path, tiny):
    run = Run(tmp_path, tiny(), gpus="0")
    run.environment["SIMULATED_BROKEN_KERNEL"] = "_flash_attention_forward"
    run.train(status=1)
    assert "no kernel image is available" in run.stderr
    assert run.step == 0
