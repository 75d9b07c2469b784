"""The `quartet` command. Each subcommand imports what it needs, so that --help is quick."""

import asyncio
import enum
import json
import os
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any

import typer

from quartet.errors import InputError
from quartet_coordinator.cli.errors import importing_without_torch, reporting
from quartet_coordinator.cli.stand_in import hand_over
from quartet_coordinator.storage.outputs import local_output

# These start services, and so `quartet up` takes them over.
_WARM_COMMANDS = ("train", "train-for-python", "generate", "score", "eval", "chat", "export")


class _App(typer.Typer):
    def __call__(self, *args: Any, **options: Any) -> Any:
        """It hands over before the arguments are parsed, which a warm process does sooner."""
        if not args and sys.argv[1:] and sys.argv[1] in _WARM_COMMANDS:
            try:
                with reporting():
                    hand_over("quartet_coordinator")
            except typer.Exit as stop:
                sys.exit(stop.exit_code)
        return super().__call__(*args, **options)


app = _App(
    help="Train language models from feedback.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


Overrides = Annotated[
    list[str] | None,
    typer.Argument(help="Settings such as train.steps=100.", metavar="[KEY=VALUE]..."),
]
Model = Annotated[
    str, typer.Argument(help="A hub id, a folder, a run or RUN@STEP.", metavar="MODEL")
]
DataName = Annotated[str, typer.Argument(help="A file, a folder or a hub id.", metavar="DATA")]
ConfigFile = Annotated[Path, typer.Argument(help="A TOML file.", metavar="CONFIG")]
Run = Annotated[Path, typer.Argument(help="A run folder.", metavar="RUN")]
Address = Annotated[str, typer.Argument(metavar="HOST:PORT")]
OutFile = Annotated[Path, typer.Option(help="A JSONL file.", metavar="FILE")]
MaxNewTokens = Annotated[int | None, typer.Option(help="Tokens in a response. Default: 256.")]
Temperature = Annotated[float | None, typer.Option(help="0 takes the most likely token.")]
AcceptCodeChanges = Annotated[
    bool,
    typer.Option("--accept-code-changes", help="Go on although your Python files were edited."),
]


class Role(enum.StrEnum):
    rollout = enum.auto()
    trainer = enum.auto()
    reward = enum.auto()


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="The folder.", metavar="DIR")] = Path(),
    algorithm: Annotated[str, typer.Option(help="Such as sft, dpo or ppo.")] = "grpo",
) -> None:
    """Write a config that runs on this machine, with a few rows of data to replace."""
    with reporting():
        with importing_without_torch():
            from quartet_coordinator.cli.init import init

        init(local_output(folder, "DIR"), algorithm)


@app.command()
def train(
    config: ConfigFile,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Check config and data, print the plan, load no model."),
    ] = False,
    stage: Annotated[
        str | None, typer.Option(help="Run only this stage, and those that it builds on.")
    ] = None,
    accept_code_changes: AcceptCodeChanges = False,
) -> None:
    """Train a model, or resume the run in its folder."""
    with reporting("The same command resumes from the last checkpoint."):
        with importing_without_torch():
            from quartet_coordinator.cli.train import train
            from quartet_coordinator.config.stages import load_stages, select_stages

        stages = load_stages(config, overrides or [])
        selected = select_stages(stages, stage)
        train(selected, stages, dry_run=dry_run, accept_code_changes=accept_code_changes)


@app.command(hidden=True)
def train_for_python() -> None:
    with reporting():
        with importing_without_torch():
            from quartet_coordinator.cli.for_python import train_for_python

        train_for_python()


@app.command()
def sweep(
    config: ConfigFile,
    settings: Annotated[
        list[str],
        typer.Argument(
            help="Such as train.learning_rate=1e-5,3e-5. One value holds for all runs.",
            metavar="KEY=VALUE,VALUE...",
        ),
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and list the runs, and start none.")
    ] = False,
    accept_code_changes: AcceptCodeChanges = False,
) -> None:
    """Train with each combination of the values, on warm services, and compare the runs."""
    with reporting("The same command resumes the sweep."):
        with importing_without_torch():
            from quartet_coordinator.cli.sweep import sweep

        sweep(config, settings, dry_run=dry_run, accept_code_changes=accept_code_changes)


@app.command()
def up() -> None:
    """Keep this machine's services warm, so that runs start at once."""
    with reporting():
        from quartet_coordinator.cli.up import up

        up()


@app.command()
def down() -> None:
    """Stop keeping services warm. Runs that have started go on."""
    with reporting():
        from quartet_coordinator.cli.up import down

        down()


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    gpu: Annotated[
        str | None,
        typer.Option(help="Such as H100, or cpu. Default: this machine's.", metavar="TYPE"),
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(help="How many.", min=1, max=65536, metavar="N")
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            help="Take each prompt or example as this long, and read no data.",
            min=1,
            max=1 << 24,
            metavar="N",
        ),
    ] = None,
) -> None:
    """Show the memory, layout and speed that a run would have. It reads no weights."""
    with reporting():
        with importing_without_torch():
            from quartet_coordinator.cli.plan import plan
            from quartet_coordinator.config.stages import load_stages

        plan(load_stages(config, overrides or []), gpu, gpus, tokens)


def _sampling(overrides: list[str] | None, **options: float | None) -> list[str]:
    keys = {
        "samples": "rollout.samples_per_prompt",
        "max_new_tokens": "rollout.max_new_tokens",
        "temperature": "eval.temperature",
    }
    given = [f"{keys[name]}={value}" for name, value in options.items() if value is not None]
    return [*(overrides or []), *given]


@app.command()
def generate(
    model: Model,
    data: DataName,
    out: OutFile,
    overrides: Overrides = None,
    samples: Annotated[
        int | None, typer.Option(help="Responses to each prompt. Default: 1.")
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
) -> None:
    """Write each row with a `response`, one JSON line for each sample."""
    with reporting("The same command goes on from there."):
        with importing_without_torch():
            from quartet_coordinator.cli.generate import generate

        options = {"samples": samples, "max_new_tokens": max_new_tokens, "temperature": temperature}
        generate(model, data, local_output(out, "--out"), _sampling(overrides, **options))


@app.command()
def score(
    model: Annotated[
        str, typer.Argument(help="A reward model, FILE.py:NAME or rule:NAME.", metavar="MODEL")
    ],
    data: DataName,
    out: OutFile,
    overrides: Overrides = None,
    label: Annotated[str | None, typer.Option(help="The model's class or head.")] = None,
    accept_code_changes: AcceptCodeChanges = False,
) -> None:
    """Write each row with the `score` of its response."""
    with reporting("The same command goes on from there."):
        with importing_without_torch():
            from quartet_coordinator.cli.score import score

        out = local_output(out, "--out")
        score(model, data, out, label, overrides or [], accept_code_changes=accept_code_changes)


@app.command()
def chat(
    model: Model,
    overrides: Overrides = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
) -> None:
    """Talk to a model."""
    with reporting():
        with importing_without_torch():
            from quartet_coordinator.cli.chat import chat

        chat(model, _sampling(overrides, max_new_tokens=max_new_tokens, temperature=temperature))


@app.command()
def export(
    run: Run,
    out: Annotated[Path, typer.Option(help="A new folder.", metavar="DIR")],
    step: Annotated[int | None, typer.Option(help="By default, the newest checkpoint's.")] = None,
    adapter: Annotated[
        bool | None,
        typer.Option("--adapter/--merged", help="For a LoRA run. The default follows model.save."),
    ] = None,
    best: Annotated[
        bool, typer.Option("--best", help="Take the best-evaluated checkpoint.")
    ] = False,
) -> None:
    """Write a checkpoint as a folder that transformers loads."""
    with reporting():
        with importing_without_torch():
            from quartet_coordinator.cli.export import export

        export(run, local_output(out, "--out"), step, adapter, best=best)


@app.command("eval")
def evaluate(
    suite: Annotated[
        str,
        typer.Option(
            help="reward, gsm8k, rouge, ifeval, mt-bench, arena-hard or win-rate.", metavar="NAME"
        ),
    ],
    data: Annotated[str, typer.Option(help="Its questions.", metavar="FILE")],
    out: Annotated[Path, typer.Option(help="A JSON file.", metavar="FILE")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            help="A hub id, a model's or a run's folder, or a checkpoint; then any settings.",
            metavar="[MODEL] [KEY=VALUE]...",
        ),
    ] = None,
    responses: Annotated[
        str | None, typer.Option(help="Grade these, in place of a model's.", metavar="FILE")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(help="Answers to beat, or for mt-bench right ones.", metavar="FILE"),
    ] = None,
    judge: Annotated[str | None, typer.Option(help="The judge.", metavar="MODEL")] = None,
    judge_url: Annotated[
        str | None, typer.Option(help="An OpenAI-compatible API that serves it.", metavar="URL")
    ] = None,
    reward: Annotated[
        str | None, typer.Option(help="A reward model, FILE.py:NAME or rule:NAME.", metavar="MODEL")
    ] = None,
    label: Annotated[str | None, typer.Option(help="That model's class or head.")] = None,
    rows: Annotated[int | None, typer.Option(help="Use only this many questions.")] = None,
    samples: Annotated[int | None, typer.Option(help="Responses to each. Default: 1.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="Default: 1024, or 4096 for mt-bench and arena-hard.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="Default: 0 for one sample, and else 1.")
    ] = None,
) -> None:
    """Grade a model on a benchmark, with a confidence interval for each metric."""
    with reporting():
        with importing_without_torch():
            from quartet_coordinator.cli.evaluate import Request, evaluate

        out, overrides = local_output(out, "--out"), list(arguments or [])
        names_model = overrides and ("=" not in overrides[0] or Path(overrides[0]).is_dir())
        model = overrides.pop(0) if names_model else None
        table = {"suite": suite, "data": data, "against": against, "rows": rows, "samples": samples}
        settings = {**table, "max_new_tokens": max_new_tokens, "temperature": temperature}
        request = Request(model, responses, settings, judge, judge_url, reward, label, overrides)
        evaluate(request, out)


@app.command()
def compare(
    paths: Annotated[
        list[Path],
        typer.Argument(
            help="Files from `quartet eval`, runs, or a sweep. The first is the baseline.",
            metavar="BEFORE AFTER...",
        ),
    ],
    gate: Annotated[
        list[str] | None,
        typer.Option(
            help="Fail if this metric fell. `main` is each suite's own; -NAME fails if it rose.",
            metavar="NAME",
        ),
    ] = None,
    tolerance: Annotated[float, typer.Option(help="How far it may fall.", min=0)] = 0,
) -> None:
    """Compare evaluations or runs prompt by prompt, as a release gate if you like."""
    with reporting():
        with importing_without_torch():
            from quartet_coordinator.cli.compare import compare_all

        compare_all(paths, gate or [], tolerance)


@app.command()
def report(
    runs: Annotated[
        list[Path], typer.Argument(help="Several, or a sweep's, are overlaid.", metavar="RUN...")
    ],
    out: Annotated[
        Path | None, typer.Option(help="Default: the first run's report.html.", metavar="FILE")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Keep it up with a live run.")] = False,
) -> None:
    """Write one HTML page with a run's verdict, alerts, curves and transcripts."""
    with reporting():
        with importing_without_torch():
            from quartet_coordinator.cli.report import report
            from quartet_coordinator.storage.sweep_folder import runs_in

        runs = [run for path in runs for run in runs_in(path) or [path]]
        report(runs, out and local_output(out, "--out"), follow=follow)


@app.command(
    context_settings={
        "allow_extra_args": True,
        "ignore_unknown_options": True,
        "allow_interspersed_args": False,
    }
)
def serve(context: typer.Context, role: Role) -> None:
    """Start one service, empty until a run loads it.

    It needs --listen HOST:PORT, and QUARTET_CERTS or, on loopback, QUARTET_TOKEN.
    `quartet serve ROLE --help` lists a role's options.
    """
    from quartet_coordinator.cluster.launchers.env_vars import service_command, service_environment

    os.execve(sys.executable, [*service_command(role), *context.args], service_environment())


@app.command()
def status(
    run: Run,
    every: Annotated[
        float | None, typer.Option(help="Repeat at this interval.", metavar="SECONDS", min=0.1)
    ] = None,
) -> None:
    """Show each replica of a live run, and its bottleneck."""
    with reporting():
        from quartet_coordinator.cli.status import show_status

        asyncio.run(show_status(run, every))


@app.command()
def join(
    run: Run,
    role: Annotated[
        str, typer.Argument(help="rollout, reward, reference or teacher.", metavar="ROLE")
    ],
    address: Address,
) -> None:
    """Add a running service to a live run, as a further replica."""
    with reporting():
        from quartet_coordinator.cli.replicas import join

        asyncio.run(join(run, role, address))


@app.command()
def leave(run: Run, address: Address) -> None:
    """Take a replica out of a live run, once it has finished its work."""
    with reporting():
        from quartet_coordinator.cli.replicas import leave

        asyncio.run(leave(run, address))


@app.command()
def doctor(
    config: Annotated[
        Path | None, typer.Argument(help="Also check its services.", metavar="[CONFIG]")
    ] = None,
    overrides: Overrides = None,
    self_test: Annotated[
        bool | None,
        typer.Option(help="Train a tiny model. By default, on a GPU node and without a CONFIG."),
    ] = None,
) -> None:
    """Check this machine and the links to services, and say how to fix what is wrong."""
    with reporting():
        with importing_without_torch():
            from quartet_coordinator.cli.doctor import doctor
            from quartet_coordinator.config.stages import load_stages

        stages = load_stages(config, overrides or []) if config else []
        asyncio.run(doctor([stage.preview for stage in stages], with_self_test=self_test))


@app.command()
def certs(folder: Annotated[Path, typer.Argument(help="The folder.", metavar="DIR")]) -> None:
    """Make a token and certificates for mutual TLS, unless DIR has them."""
    with reporting():
        from quartet_coordinator.cli.certs import make_certs

        make_certs(local_output(folder, "DIR"))


@app.command()
def health(address: Address) -> None:
    """Exit with status 0 if the service is serving."""
    with reporting():
        from quartet.rpc.peer import check_health

        asyncio.run(check_health("Quartet", address))


@app.command()
def check_reward(
    target: Annotated[str, typer.Argument(help="gRPC or HTTP.", metavar="HOST:PORT|URL")],
    prompt: Annotated[str, typer.Option(help="The prompt to send.")] = "What is 6 x 7?",
    label: Annotated[str, typer.Option(help="Its label, as JSON.")] = '"42"',
    row: Annotated[str, typer.Option(help="Its other columns, as a JSON object.")] = "{}",
    token_env: Annotated[str | None, typer.Option(help="As in [[rewards]].")] = None,
    ca_file: Annotated[str | None, typer.Option(help="As in [[rewards]].")] = None,
    certs: Annotated[str | None, typer.Option(help="As in [[rewards]].")] = None,
    plaintext: Annotated[bool, typer.Option("--plaintext", help="As in [[rewards]].")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds for one call.")] = 60,
) -> None:
    """Test your own reward service against the contract."""
    with reporting():
        from quartet_coordinator.cli.check_reward import check_reward
        from quartet_coordinator.config.load import load_reward

        try:
            value = json.loads(label)
        except ValueError:
            raise InputError("--label should be JSON; put text in double quotes") from None
        try:
            columns = {"prompt": prompt, "label": value} | json.loads(row)
        except (TypeError, ValueError):
            raise InputError("--row should be a JSON object, such as '{\"level\": 3}'") from None
        reward = load_reward(
            {"url" if "://" in target else "address": target, "timeout": timeout}
            | {"token_env": token_env, "ca_file": ca_file, "certs": certs, "plaintext": plaintext}
        )
        asyncio.run(check_reward(reward, prompt, value, columns))


for entry in entry_points(group="quartet.commands"):
    app.command(entry.name)(entry.load())
