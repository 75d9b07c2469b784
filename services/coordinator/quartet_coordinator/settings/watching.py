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
    """[Benchmarks](evaluation.md) that the policy takes whenever it is evaluated."""

    suite: Literal["reward", "gsm8k", "rouge", "ifeval", "mt-bench", "arena-hard", "win-rate"]
    """How it is read and graded."""
    data: Text
    """Its questions: a file, a folder or a hub data set."""
    name: Text | None = None
    """Its name in the metrics. By default the suite's."""
    judge: Text | None = None
    """For `mt-bench`, `arena-hard` and `win-rate`, the name of a `[[frozen]]` model."""
    against: Text | None = None
    """A file of answers: those to beat or, for `mt-bench`, those that the judge takes as right."""
    rows: Count | None = None
    """Read only so many questions."""
    samples: Annotated[int, Field(ge=1, le=4096)] = 1
    """Responses to each. With several, a pass or fail also gives pass@k."""
    temperature: TemperatureOrGreedy | Auto = "auto"
    """`auto` is greedy for one sample, and 1 for several."""
    max_new_tokens: Count | Auto = "auto"
    """The most tokens in a response. `auto` is 4096 for `mt-bench` and `arena-hard`, else 1024."""
    fields: dict[str, str] = {}
    """Keys of `[data]` that say how to read it, such as `prompt_key`, `subset` or `eval_split`."""

    @property
    def title(self) -> str:
        return self.name or self.suite


class AlertsConfig(Section):
    """[Alerts](alerts.md) says what each means."""

    stop: list[AlertKind] = []
    """The kinds that end the run. `model/` is then the last checkpoint from before the trouble."""
    ignore: list[AlertKind] = []
    """The kinds not to raise."""
    window: Annotated[int, Field(ge=2, le=1000)] = 5
    """The steps over which a figure's median is taken."""
    kl: Positive = 1.0
    """The `kl` above which it counts as running away, if it is still growing."""
