import pytest

import quartet
from quartet.errors import InputError
from tests.support.runs import REWARDS
from tests.support.services import TOKEN


async def test_a_run_is_trained_and_read_from_within_an_event_loop(run, monkeypatch, capsys):
    monkeypatch.setenv("QUARTET_TOKEN", TOKEN)
    rewards = [{"function": f"{REWARDS}:letters", "name": 'é "x"', "weight": 2.0}]
    found = quartet.train(run.config, run.dir, {"train.steps": 2, "rewards": rewards})
    assert (found.metrics, found.samples, found.alerts) == (run.metrics, run.samples, [])
    assert found.metrics[0]["reward/mean"] == pytest.approx(2 * found.metrics[0]['reward/é "x"'])
    assert (found.model / "config.json").exists() and "step 2/2" in capsys.readouterr().out
    with pytest.raises(InputError, match="did you mean train"):
        quartet.train(run.config, run.dir, {"train.step": 2})
