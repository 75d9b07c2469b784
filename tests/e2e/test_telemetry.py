import json
import re

import pytest

from quartet_coordinator.cli.status import bottleneck
from tests.support.otlp import Receiver
from tests.support.runs import Run, free_port, function, quartet
from tests.support.services import TOKEN


def test_each_step_is_one_trace_through_all_four_services(tmp_path, tiny):
    run, receiver = Run(tmp_path, tiny()), Receiver()
    with receiver.serving() as endpoint:
        run.environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = endpoint
        run.train(
            "rollout.max_staleness=1",
            f"rewards=[{function('quoting', on_failure=json.dumps('drop'))}]",
        )
    assert run.stderr == ""
    spans, log = receiver.spans, (run.dir / "logs/coordinator.log").read_text()
    steps = {span.attributes["quartet.step"]: span for span in spans if span.name == "step"}
    assert len({span.trace for span in steps.values()}) == len(run.metrics) == 4
    for row in run.metrics:
        step, tokens = (
            row["step"],
            round(row["response_length/mean"] * (24 - row["dropped_episodes"])),
        )
        step_spans = [span for span in spans if span.trace == steps[step].trace]
        found = {(span.service.removeprefix("quartet-"), span.name): span for span in step_spans}
        assert found.keys() >= {
            *(
                ("coordinator", name)
                for name in ("sample", "score", "wait", "train", "weight_sync")
            ),
            *(("trainer", name) for name in ("forward", "backward", "optimizer")),
            ("rollout", "RolloutService/Generate"),
            ("reward", "ScoringService/Score"),
            ("reward", "ReferenceService/LogProbs"),
        }
        assert {span.parent for span in step_spans} <= {b"", *(span.id for span in step_spans)}
        assert steps[step].attributes["quartet.tokens"] == tokens
        assert found["rollout", "RolloutService/Generate"].attributes["quartet.tokens"] >= tokens
        received = found["rollout", "RolloutService/ReceiveWeights"]
        assert received.attributes["quartet.policy_version"] == step
        assert re.search(f"trace_id={steps[step].trace}: step {step} ", log)
    failures = re.findall(
        r"trace_id=(\w+): quoting failed", (run.dir / "logs/reward.log").read_text()
    )
    assert set(failures) & {span.trace for span in steps.values()}

    assert b"abacus" not in receiver.bytes
    assert TOKEN.encode() not in receiver.bytes
    metrics = receiver.metrics
    assert metrics["quartet-coordinator", "quartet.staleness"] == 1
    assert (
        metrics["quartet-coordinator", "quartet.throughput"] == run.metrics[-1]["tokens_per_second"]
    )
    assert metrics["quartet-coordinator", "quartet.queue", "scoring"] == 0
    for role in ("rollout", "reward", "trainer"):
        assert 0 < metrics[f"quartet-{role}", "quartet.idle_share"] < 1
        assert metrics[f"quartet-{role}", "quartet.tokens"] > 0


def test_a_dead_collector_changes_nothing(run):
    run.environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{free_port()}"
    assert run.train().stderr == ""
    assert len(run.metrics) == 4


@pytest.mark.slow
def test_status_shows_each_replica_and_names_a_slow_scorer(run):
    process = run.start("train.steps=1000", f"rewards=[{function('slow')}]")
    run.wait_for_step(process, 2)
    shown = quartet("status", run.dir)
    assert (run.dir / ".control.json").stat().st_mode & 0o077 == 0
    for service in json.loads((run.dir / "services.json").read_text()):
        assert re.search(rf"{service['role']} +{service['address']} +(idle|busy)", shown)
    assert "bottleneck: reward" in shown
    process.kill()
    process.communicate()
    assert "is not running" in quartet("status", run.dir, status=1)
    assert "not a run folder" in quartet("status", run.home, status=2)


@pytest.mark.parametrize(
    ("sample", "score", "wait", "train", "name"),
    [
        (3, 3, 6, 4, "trainer"),
        (5, 1, 6, 4, "rollout"),
        (9, 1, 1, 4, "trainer"),
        (1, 19, 6, 4, "reward"),
    ],
)
def test_the_bottleneck_is_what_the_loop_waits_for(sample, score, wait, train, name):
    times = {"sample": sample, "score": score, "wait": wait, "train": train, "sync": 1, "step": 11}
    assert bottleneck({f"time/{key}": value for key, value in times.items()})[0] == name
