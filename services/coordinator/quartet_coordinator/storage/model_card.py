"""The README.md of an exported model: its base, method, data, settings and held-out results.

It is made to be published. Of the config's texts it shows only choices and names, and of a path or
a URL only the last part.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal, get_args, get_origin

from huggingface_hub import EvalResult, ModelCardData
from pydantic import ValidationError

from quartet.caller.references import PREFIX
from quartet.errors import InputError
from quartet.files import write_durably
from quartet.v1.trainer_pb2 import HEAD_POLICY, HEAD_REWARD, HEAD_STEPS
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.config.load import MODEL_KEYS
from quartet_coordinator.config.unused import inapplicable_settings
from quartet_coordinator.console import printable, report
from quartet_coordinator.data.formats import is_hub_id
from quartet_coordinator.metrics.results import Change, Result
from quartet_coordinator.metrics.statistics import Interval
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.storage.checkpoints import RunState
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.journal import read_lines

_KINDS = {
    HEAD_POLICY: ("A language model", "text-generation"),
    HEAD_REWARD: ("A reward model", "text-classification"),
    HEAD_STEPS: ("A process reward model", "token-classification"),
}
_TABLES = ("model", "data", "environment", "shaping", "rollout", "train", "eval")
# Other sections show these.
_SKIPPED = {"model.name", "data.train", "data.eval", "data.blend", "eval.rewards", "eval.suites"}
_SKIPPED |= {"model.save"}
_ALWAYS = {"train.learning_rate", "train.schedule", "train.batch_size", "train.kl_coef"}
_ALWAYS |= {"train.beta", "train.average"}
_OF_SAMPLING = {"prompts_per_step", "samples_per_prompt", "max_new_tokens", "temperature"}
_SOURCES = MODEL_KEYS | {"train.loss", "train.estimator", "environment.function"}
_SOURCES |= {"data.chat_template", "data.environment", "data.reference"}
_NAMES = re.compile(r"model\.(lora_\w+|special_tokens)|data\.(\w+_key|\w*split|subset)")
_MODEL_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class _Evaluation:
    result: Result
    first_step: int
    # These are from the earliest evaluation under the same conditions, if there is an earlier one.
    before: Mapping[str, Interval]
    changes: Mapping[str, Change]


def write_card(model: Path, run: RunFolder, state: RunState) -> None:
    """`model` is the export of the checkpoint that `state` describes."""
    config = run.stored_config()
    try:
        evaluations = _evaluations(run, state.step)
    except (InputError, KeyError, ValidationError):
        report(f"{run.evaluations} is damaged, so the model card has no results.")
        evaluations = []
    adapter = model / "adapter_config.json"
    base = json.loads(adapter.read_bytes())["base_model_name_or_path"] if adapter.exists() else None
    name = printable(run.path.name)
    parts = [
        f"---\n{_metadata(name, config, base, evaluations).to_yaml()}\n---",
        f"# {_code(name)}",
        *_summary(config, state, base),
        "## Data",
        _table(["Use", "Data set", "Weight"], list(_data(config))),
        *_rewards(config),
        "## Held-out results",
        *_results(config, state.step, evaluations),
        "## Settings",
        "The others are at Quartet's defaults. Prompts and other free text are not shown.",
        _table(["Setting", "Value"], list(_settings(config))),
    ]
    write_durably(model / "README.md", ("\n\n".join(parts) + "\n").encode())


def _public(source: str) -> str:
    """Returns a hub id as it is, and the end of a path or a URL."""
    if source.startswith(PREFIX):
        return "(given from Python)"
    if "://" in source:
        source = "/" + re.split("[?#]", source.partition("://")[2])[0].partition("/")[2]
    if not (path := PurePosixPath(source)).is_absolute():
        return source
    # Every run calls its result `model`.
    return f"{path.parent.name}/model" if path.name == "model" else path.name or "(not shown)"


def _code(text: str) -> str:
    """Returns a code span, in which Markdown and HTML have no effect, and which fits in a table."""
    text = re.sub(r"(\\*)\|", r"\1\1\\|", printable(text))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Empty columns are left out."""
    columns = [(c[0], "---", *c[1:]) for c in zip(headings, *rows, strict=True) if any(c[1:])]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def _evaluations(run: RunFolder, step: int) -> list[_Evaluation]:
    firsts: dict[tuple[str, str], dict[str, Any]] = {}
    found = {}
    for record in read_lines(run.evaluations):
        key = record["suite"], record["conditions"]
        if record["step"] < step:
            firsts.setdefault(key, record)
        elif record["step"] == step:
            result = Result.model_validate(record)
            evaluation = _Evaluation(result, step, {}, {})
            if key in firsts:
                first, start = Result.model_validate(firsts[key]), firsts[key]["step"]
                evaluation = _Evaluation(result, start, first.intervals, first.changes(result))
            found[result.suite] = evaluation
    return list(found.values())


def _metadata(
    name: str, config: Config, adapter_base: str | None, evaluations: Sequence[_Evaluation]
) -> ModelCardData:
    head = ALGORITHMS[config.algorithm].head
    task = "image-text-to-text" if config.data.has_images else _KINDS[head][1]
    base = (adapter_base or config.model.name).partition("@")[0]
    on_hub = bool(_MODEL_ID.fullmatch(base))
    trained_on = [s.train for s in config.data.sources if s.train and is_hub_id(s.train)]
    results = []
    # With a moving average, the results are not this model's.
    for result in (e.result for e in evaluations if not config.train.ema_decay):
        suite, main = printable(result.suite), printable(result.main)
        if mean := result.intervals.get(result.main):
            kind = re.sub(r"[^\w-]", "-", suite, flags=re.ASCII)
            results.append(EvalResult(task, kind, suite, main, round(float(mean.value), 6)))
    return ModelCardData(
        base_model=base if on_hub else None,
        base_model_relation=("adapter" if adapter_base else "finetune") if on_hub else None,
        datasets=list(dict.fromkeys(trained_on)) or None,
        eval_results=results or None,
        model_name=name,
        library_name="peft" if adapter_base else "transformers",
        pipeline_tag=task,
        tags=["quartet", config.algorithm, *(["lora"] if adapter_base else [])],
    )


def _summary(config: Config, state: RunState, adapter_base: str | None) -> Iterator[str]:
    name, kind = config.model.name, _KINDS[ALGORITHMS[config.algorithm].head][0]
    # A folder has a fingerprint in place of a commit.
    commit = "" if Path(name).is_absolute() else state.models.get(name)
    start = _code(_public(name)) + (f" at commit {_code(commit)}" if commit else "")
    yield (
        f"{kind}, trained from {start} with Quartet's {_code(config.algorithm)}. "
        f"This is step {state.step}."
    )
    if source := config.run.branch_from:
        yield f"Its run is a branch of {_code(_public(source))}, and the steps include that one's."
    if adapter_base:
        yield f"The folder holds a LoRA adapter for {_code(_public(adapter_base))}."
    if state.heads:
        yield f"Its heads: {', '.join(map(_code, state.heads))}."


def _data(config: Config) -> Iterator[list[str]]:
    for source in config.data.sources:
        for use, name in (("Training", source.train), ("Held out", source.eval)):
            if name:
                subset = f", {_code(source.subset)}" if source.subset else ""
                weight = f"{source.weight:g}" if source.weight and use == "Training" else ""
                yield [use, _code(_public(name)) + subset, weight]
    if held_out := config.data.held_out:
        size = f"{held_out * 100:g}%" if held_out < 1 else held_out
        yield ["Held out", f"{size} of the training rows", ""]
    for suite in config.eval.suites:
        yield [f"The suite {_code(suite.title)}", _code(_public(suite.data)), ""]


def _scorer(reward: RewardConfig, config: Config) -> str:
    if reward.is_custom:
        return "a reward service"
    if reward.judge:
        judge = next(model for model in config.frozen if model.name == reward.judge)
        return f"the judge {_code(_public(judge.model))}"
    if reward.function:
        return f"the function {_code(reward.function.rpartition(':')[2])}"
    return (
        f"the model {_code(_public(reward.model))}" if reward.model else f"the rule {reward.rule}"
    )


def _rewards(config: Config) -> list[str]:
    rows = [[_code(r.title), _scorer(r, config), f"{r.weight:g}"] for r in config.rewards]
    rows += [[_code(r.title), _scorer(r, config), "only evaluates"] for r in config.eval.rewards]
    return ["## Rewards", _table(["Name", "Scorer", "Weight"], rows)] if rows else []


def _figure(mean: Interval | None, sign: str = "") -> str:
    if mean is None:
        return ""
    bounds = f" ({mean.low:{sign}.4g} to {mean.high:{sign}.4g})" if math.isfinite(mean.low) else ""
    return f"{mean.value:{sign}.4g}{bounds}"


def _results(config: Config, step: int, evaluations: Sequence[_Evaluation]) -> Iterator[str]:
    if not evaluations:
        yield f"Step {step} was not evaluated."
        return
    yield "Each figure is a mean with its 95% interval. A change compares the same prompts."
    if config.train.ema_decay:
        yield "This model is a moving average, and the figures are those of the live weights."
    for evaluation in evaluations:
        result, before, changes = evaluation.result, evaluation.before, evaluation.changes
        rows = [
            [
                _code(name),
                _figure(before.get(name)),
                _figure(mean),
                _figure(changes[name].by if name in changes else None, "+"),
            ]
            for name, mean in result.intervals.items()
        ]
        start = f"Step {evaluation.first_step}" if evaluation.first_step else "Before training"
        yield f"### {_code(result.suite)}"
        yield _table(["Metric", start, f"Step {step}", "Change"], rows)
        yield " ".join([f"Prompts: {len(result.prompts)}.", *result.caveats()])


def _choices(annotation: Any) -> list[object]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in _choices(member)]


def _settings(config: Config) -> Iterator[list[str]]:
    always = set(_ALWAYS)
    if ALGORITHMS[config.algorithm].samples:
        always |= {f"rollout.{name}" for name in _OF_SAMPLING}
    skipped = _SKIPPED | inapplicable_settings(config).keys()
    yield [_code("run.seed"), _code(str(config.run.seed))]
    for table in _TABLES:
        section = getattr(config, table)
        defaults = ALGORITHMS[config.algorithm].defaults.get(table, {})
        for name, field in type(section).model_fields.items():
            key, value = f"{table}.{name}", getattr(section, name)
            is_shown = key in always or name in defaults or value != field.default
            if key in skipped or not is_shown:
                continue
            if key in _SOURCES:
                value = _public(value)
            text = json.dumps(value, ensure_ascii=False, default=str)
            is_name = key in _SOURCES or _NAMES.fullmatch(key)
            is_safe = is_name or value in _choices(field.annotation) or '"' not in text
            yield [_code(key), _code(text) if is_safe else "not shown"]
