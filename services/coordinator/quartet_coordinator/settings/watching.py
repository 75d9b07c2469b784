"""The settings for benchmarks and alerts. None changes what a run learns."""

from typing import Annotated, Literal

from pydantic import Field

from quartet_coordinator.settings.section import (
    Auto,
    Count,
    Positive,
    Section,
    TemperatureOrGreedy,
    Text,
)

AlertKind = Literal[
    "reward_hacking",
    "length_hacking",
    "entropy_collapse",
    "repetition",
    "runaway_kl",
    "logprob_gap",
    "no_signal",
    "truncation",
]


class SuiteConfig(Section):
    """Each table is a [benchmark](evaluation.md) that runs at every evaluation of the policy."""

    suite: Literal["reward", "gsm8k", "rouge", "ifeval", "mt-bench", "arena-hard", "win-rate"]
    """The kind of benchmark, which decides how its data is read and graded."""
    data: Text
    """The benchmark's questions: a file, a folder or a hub data set."""
    name: Text | None = None
    """The benchmark's name in the metrics. By default the value of `suite`."""
    judge: Text | None = None
    """For `mt-bench`, `arena-hard` and `win-rate`, the name of a `[[frozen]]` model."""
    against: Text | None = None
    """A file of baseline answers to compare with or, for `mt-bench`, of reference answers."""
    rows: Count | None = None
    """Read at most this many questions."""
    samples: Annotated[int, Field(ge=1, le=4096)] = 1
    """The number of responses to each question. With several, pass-or-fail suites report pass@k."""
    temperature: TemperatureOrGreedy | Auto = "auto"
    """The sampling temperature. `auto` is greedy for one sample, and 1 for several."""
    max_new_tokens: Count | Auto = "auto"
    """The most tokens in a response. `auto` is 4096 for `mt-bench` and `arena-hard`, else 1024."""
    fields: dict[str, str] = {}
    """Keys of `[data]` that say how to read `data`, such as `prompt_key` or `eval_split`."""

    @property
    def title(self) -> str:
        return self.name or self.suite


class AlertsConfig(Section):
    """[Alerts](alerts.md) explains each kind of alert."""

    stop: list[AlertKind] = []
    """The alerts that stop the run. `model/` is then the last checkpoint before the problem."""
    ignore: list[AlertKind] = []
    """The alerts that are never raised."""
    window: Annotated[int, Field(ge=2, le=1000)] = 5
    """The number of steps over which a metric's median is taken."""
    kl: Positive = 1.0
    """`runaway_kl` is raised if the `kl` metric is above this and still growing."""
