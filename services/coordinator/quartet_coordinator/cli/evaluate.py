"""`quartet eval`: one suite, on a model, a checkpoint or a file of answers."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quartet.errors import InputError, QuartetError
from quartet.files import write_durably
from quartet.model_files import fingerprint
from quartet_coordinator.cli.batch_job import job_config
from quartet_coordinator.cli.input_models import InputModels
from quartet_coordinator.cli.process import run_logged
from quartet_coordinator.cli.score import scorer_table
from quartet_coordinator.config.load import anchored
from quartet_coordinator.console import say, table
from quartet_coordinator.data.formats import local_files
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.evaluation.runner import BenchmarkRunner, BenchmarkSettings
from quartet_coordinator.evaluation.saved_work import SavedWork
from quartet_coordinator.evaluation.suites.base import Answer, Graders
from quartet_coordinator.metrics.results import Result
from quartet_coordinator.runtime.preflight import layout_of
from quartet_coordinator.runtime.services import start_services
from quartet_coordinator.settings.agents import FrozenConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.roles import scoring_roles
from quartet_coordinator.sizing.workload import StepShape, Workload
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.permissions import data_mask, masked, privacy_mask
from quartet_coordinator.storage.provenance import pinned

_NO_MODEL = "none"
# This holds the question, a verdict, and two of the longest answers that a suite has by default.
_JUDGE_TOKENS = 12288


@dataclass(frozen=True)
class Request:
    model: str | None
    responses: str | None
    suite: dict[str, Any]  # This is a table of `[[eval.suites]]`, with None for what is unset.
    judge: str | None
    judge_url: str | None
    reward: str | None
    label: str | None
    overrides: Sequence[str]


def _config(request: Request, model: str | None, folder: Path) -> Config:
    suite = {key: value for key, value in request.suite.items() if value is not None}
    suite |= {k: anchored(suite[k], "eval.suites.data") for k in suite.keys() & {"data", "against"}}
    raw: dict[str, Any] = {"data": {}, "eval": {"suites": [suite]}}
    if request.reward:
        raw["rewards"] = [scorer_table(request.reward, request.label)]
    if request.judge:
        name = request.judge if request.judge_url else anchored(request.judge, "frozen.model")
        where = {"url": request.judge_url} if request.judge_url else {"max_length": _JUDGE_TOKENS}
        raw["frozen"] = [{"name": "judge", "model": name, "max_new_tokens": 1024, **where}]
        suite["judge"] = "judge"
    raw["model"] = {"name": model or _NO_MODEL}
    config = InputModels(folder).resolve(job_config("eval", raw, request.overrides, folder))
    if model or not config.colocated_models:
        return config
    # With nothing to sample, the judge is the one model that a replica holds.
    judge = config.colocated_models[0]
    if "max_reasoning_tokens" in judge.model_dump(exclude_defaults=True):
        raise InputError(
            "frozen.max_reasoning_tokens does not apply to a local judge of --responses; "
            "raise its max_new_tokens instead"
        )
    data = judge.model_dump(include={"max_length", "chat_template_kwargs"})
    rollout = {"max_new_tokens": judge.max_new_tokens}
    config = config.changed(model={"name": judge.model}, data=data, rollout=rollout)
    return config.model_copy(update={"frozen": []})


def _local_model(name: str, config: Config) -> object:
    """Returns what decides the outputs of a model on Quartet's services, besides its inputs."""
    settings = config.model_dump(
        include={"model", "data", "rollout"},
        exclude={"model": {"name"}, "rollout": {"replicas", "gpu_memory_fraction"}},
    )
    return [fingerprint(Path(name)) if Path(name).is_dir() else pinned(name), settings]


def _judge(frozen: FrozenConfig, config: Config) -> object:
    """Returns what decides a judge's verdicts, which its key and its timeout do not."""
    settings = frozen.model_dump(exclude={"token_env", "ca_file", "plaintext", "timeout"})
    return settings if frozen.url else [settings, _local_model(frozen.model, config)]


def _saved_work(config: Config, folder: Path) -> tuple[SavedWork, SavedWork, SavedWork]:
    """Opens the answers, verdicts and scores of earlier attempts with the same settings."""
    model = _local_model(config.model.name, config) if config.model.name != _NO_MODEL else None
    judges = [_judge(frozen, config) for frozen in config.frozen] or model
    scorers = [
        [r.model_dump(exclude={"timeout", "workers"}), r.model and _local_model(r.model, config)]
        for r in config.rewards
    ]
    # There is no telling whether a user's function or service would still give the same scores.
    is_known = not any(reward.function or reward.is_custom for reward in config.rewards)
    return (
        SavedWork(folder / "answers.jsonl", model),
        SavedWork(folder / "verdicts.jsonl", [config.eval.suites[0].judge, judges]),
        SavedWork(folder / "scores.jsonl" if is_known else None, [scorers, judges]),
    )


class EvalJob:
    def __init__(self, config: Config, responses: str | None, folder: RunFolder) -> None:
        self._folder = folder
        suite, settings = config.eval.suites[0], BenchmarkSettings.of(config)
        self._benchmark = benchmark = BenchmarkRunner(suite, settings, config.data)
        self._given_answers: list[list[Answer]] | None = None
        self._encoder = encoder = Encoder.of(config) if config.model.name != _NO_MODEL else None
        self._longest, roles = 2, set(scoring_roles(config))
        if responses:
            self._given_answers = benchmark.given_answers(anchored(responses, "eval.suites.data"))
        if encoder:
            self._longest = encoder.max_length if responses else benchmark.longest(encoder)
            roles.add("rollout")
        questions, samples = len(benchmark.questions), benchmark.suite.samples
        step = StepShape(questions, samples, 1, self._longest, self._longest)
        self._workload = Workload.of(config, step, roles)
        self._placements = layout_of(self._workload).placements
        self._saved = _saved_work(config, folder.path)

    async def run(self) -> None:
        benchmark, (saved_answers, verdicts, scores) = self._benchmark, self._saved
        async with start_services(
            self._workload, self._placements, self._folder, self._encoder, self._longest
        ) as services:
            policy = services.policy if self._encoder else None
            judge = services.frozen.get(benchmark.suite.judge or "") or policy
            await services.load()
            answers = self._given_answers
            if answers is None:
                assert policy is not None
                say(f"answering {len(benchmark.questions)} questions")
                answers = await benchmark.generate(policy, 0, saved_answers)
            graders = Graders(services.scorers, judge, verdicts, scores)
            self.result = await benchmark.grade(answers, graders, {})
        kinds = {"prompts' answers": saved_answers, "verdicts": verdicts, "scores": scores}
        if reused := [f"{saved.reused} {kind}" for kind, saved in kinds.items() if saved.reused]:
            say(f"reused from an earlier attempt: {', '.join(reused)}")


def _result_lines(result: Result) -> list[str]:
    rows = [
        (name, f"{metric.value:.4f}", f"{metric.low:.4f} to {metric.high:.4f}")
        for name, metric in result.intervals.items()
    ]
    headings = f"{result.suite}, {len(result.prompts)} prompts", "value", "95% interval"
    return table([headings, *rows]) + result.caveats()


def _check(request: Request) -> None:
    if bool(request.model) == bool(request.responses):
        raise InputError("give either a MODEL or --responses")
    if request.judge_url and not request.judge:
        raise InputError("--judge-url needs --judge, the model's name on that server")
    if request.label and not request.reward:
        raise InputError("--label needs --reward, the model that has that class")
    if request.reward and request.suite["suite"] != "reward":
        raise InputError("--reward applies only to the suite reward")
    for key in ("samples", "max_new_tokens", "temperature"):
        if request.responses and request.suite.get(key) is not None:
            option = f"--{key.replace('_', '-')}"
            raise InputError(
                f"{option} does not apply to --responses, which are graded as they are"
            )


def evaluate(request: Request, out: Path) -> None:
    _check(request)
    if out.exists():
        try:
            Result.model_validate_json(out.read_bytes())
        except (OSError, ValueError):
            raise InputError(f"{out} exists, and is no evaluation; choose another --out") from None
    folder = RunFolder(out.resolve().parent / f".{out.name}.job")
    with folder.lock():
        model = request.model and anchored(request.model, "model.name")
        config = _config(request, model, folder.path)
        job = EvalJob(config, request.responses, folder)
        folder.protect(config)
        try:
            run_logged(folder, job.run)
        except (QuartetError, KeyboardInterrupt):
            if any(folder.path.glob("*.jsonl")):
                say(f"The work so far is in {folder.path}, and the same command goes on from it.")
            raise
    about = {"model": request.model, "responses": request.responses, "judge": request.judge}
    record = job.result.record() | {key: value for key, value in about.items() if value}
    responses = request.responses
    given = local_files(anchored(responses, "eval.suites.data")) if responses else []
    with masked(data_mask(config, out.parent) | privacy_mask(given, out.parent)):
        write_durably(out, json.dumps(record, indent=1).encode())
    say("\n".join(_result_lines(job.result)))
    if job.result.ungraded:
        say(f"The same command tries those again, and takes the rest from {folder.path}.")
    else:
        shutil.rmtree(folder.path)
