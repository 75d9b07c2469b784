"""Beginning a run from another's checkpoint, and using a run wherever a model is."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import quartet as library
from tests.released.relocation import PLACEHOLDER, PROJECT, relocate
from tests.support.runs import PROMPTS, Run, function, quartet, read_lines, timeless, write_lines
from tests.support.services import REWARDS

PPO = [
    *("algorithm=ppo", "train.kl_coef=0.05", "train.kl_target=0.001", "train.kl_horizon=24"),
    *("train.schedule=cosine", "train.steps=6", "data.held_out=1", "eval.every=2"),
    *("train.checkpoint_every=2", "train.keep_checkpoints=3"),
]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def parent(tmp_path_factory, tiny, addresses):
    return Run(tmp_path_factory.mktemp("parent"), tiny(), addresses).train(*PPO)


def command(run, *arguments, **options):
    return quartet(*arguments, cwd=run.home, env=run.environment, **options)


def test_an_unchanged_branch_equals_its_parents_continuation(parent, run):
    before = contents(parent.dir)
    assert "after step 2" in run.train(*PPO, f"run.branch_from={parent.dir}@2").stdout
    assert run.weights == parent.weights
    assert timeless(run.metrics) == timeless(parent.metrics)
    assert run.samples == parent.samples
    evaluations = (read_lines(each.dir / "evaluations.jsonl") for each in (run, parent))
    assert next(evaluations) == next(evaluations)
    assert contents(parent.dir) == before
    origin = json.loads((run.dir / "provenance.json").read_text())[0]["branched_from"]
    assert (origin["run"], origin["step"], origin["changed_settings"]) == (str(parent.dir), 2, [])


def test_a_branch_takes_other_settings_and_outlives_its_parent(parent, run):
    shutil.copytree(parent.dir, copy := run.home / "copy")
    changes = ["train.learning_rate=1e-3", "train.kl_coef=0.5", "rollout.prompts_per_step=2"]
    changes += [f"rewards=[{function('variety')}]", "train.schedule=constant"]
    settings = [*PPO, *changes, "run.branch_from=copy/checkpoints/step-00000004"]
    shown = run.train(*settings, "train.steps=5").stdout
    assert "train.learning_rate was 0.003, and is now 0.001" in shown
    assert "held-out reward at the branch point" in shown
    shutil.rmtree(copy)
    assert "resuming after step 5" in run.train(*settings).stdout

    assert run.metrics[:4] == parent.metrics[:4]
    fifth = run.metrics[4]
    assert (fifth["learning_rate"], fifth["kl_coef"]) == (1e-3, 0.5)
    assert "reward/variety" in fifth
    # The reference is still the parent's starting model, which the policy has left.
    assert fifth["kl"] > 1e-4
    prompts = [
        [row["prompt_id"] for row in r.samples if row["step"] > 4][::8] for r in (run, parent)
    ]
    assert prompts[0] == prompts[1][:4]
    newest = run.dir / "checkpoints/step-00000006"
    assert json.loads((newest / "trainer/index.json").read_text())["updates"] == 6
    assert json.loads((newest / "manifest.json").read_text())["best"]["step"] > 4
    evaluations = read_lines(run.dir / "evaluations.jsonl")
    comparable = [
        e["step"] for e in evaluations if e["conditions"] == evaluations[-1]["conditions"]
    ]
    assert comparable == [4, 5, 6]
    assert "a branch of copy after step 4" in (run.dir / "report.html").read_text()


@pytest.mark.slow
def test_a_branch_that_cannot_be_is_refused_and_leaves_nothing(parent, run, tiny):
    for settings, reason in [
        (["model.lora_rank=4", "train.optimizer=muon"], "model.lora_rank was None, and is now 4"),
        (["train.ema_decay=0.9"], "train.ema_decay was None"),
        ([f"model.name={tiny('gpt2')}"], "model.name was"),
        ([f"model.reference={tiny()}"], "model.reference was None"),
        (["train.steps=4"], "has no step left"),
        ([f"run.branch_from={parent.dir}@3"], "has checkpoints of the steps 2, 4, 6 only"),
        (["run.branch_from=nowhere"], "there is no run folder"),
        ([f"run.dir={parent.dir}"], "give it another folder"),
    ]:
        failed = run.train(*PPO, f"run.branch_from={parent.dir}@4", *settings, status=2)
        assert reason in failed.stderr
        assert not run.dir.exists()


@pytest.mark.slow
def test_other_data_is_read_from_its_start(parent, tmp_path, tiny, addresses):
    rows = [{"prompt": f"a {word}"} for word in "bcdefg"]
    run = Run(tmp_path, tiny(), addresses, rows)
    settings = f"run.branch_from={parent.dir}", "train.epochs=1", "data.shuffle=false"
    assert "read from its start" in run.train(*settings, "--dry-run").stdout
    assert not run.dir.exists()
    run.train(*settings)
    trained = [row["prompt"] for row in run.samples if row["step"] > 6][::8]
    assert (trained, run.step) == ([row["prompt"] for row in rows], 8)


@pytest.mark.slow
def test_a_live_run_can_be_branched(run, tmp_path, tiny):
    often = "train.checkpoint_every=1", "train.keep_checkpoints=1"
    process = run.start("train.steps=100000", *often)
    try:
        run.wait_for_step(process, 3)
        branch = Run(tmp_path / "branch", tiny(), rows=PROMPTS[:3])
        branch.train(f"run.branch_from={run.dir}", "train.epochs=1")
        assert process.poll() is None
    finally:
        process.kill()
        process.communicate()
    assert branch.metrics[:-1] == run.metrics[: branch.step - 1]


@pytest.mark.slow
def test_a_run_of_the_first_release_can_be_branched(tmp_path, run):
    project = run.home = shutil.copytree(PROJECT, tmp_path / "project")
    relocate(project, PLACEHOLDER, str(project))
    command(run, "train", "run.toml", "train.steps=4", "run.dir=b", "run.branch_from=runs/run")
    command(run, "train", "run.toml", "train.steps=4")
    models = [project / name / "model/model.safetensors" for name in ("b", "runs/run")]
    assert models[0].read_bytes() == models[1].read_bytes()


@pytest.mark.slow
def test_a_checkpoint_is_a_model_for_training_and_may_then_be_deleted(parent, run):
    shutil.copytree(parent.dir, copy := run.home / "copy")
    command(run, "export", "copy@2", "--out=second")
    settings = ["model.name=copy@2", f"model.reference={parent.dir}", "train.kl_coef=0.1"]
    settings.append("train.learning_rate=0")
    run.train(*settings, "--dry-run")
    assert "grpo on" in command(run, "plan", run.config, *settings)
    assert not run.dir.exists()
    run.train(*settings, "train.steps=1")
    assert run.weights == (run.home / "second/model.safetensors").read_bytes()
    assert run.metrics[0]["kl"] > 1e-6
    assert "other settings" in run.train(*settings, "model.name=copy@4", status=2).stderr
    shutil.rmtree(copy)
    assert "resuming after step 1" in run.train(*settings, "train.steps=2").stdout
    run.train(*settings, "train.steps=3", "run.dir=runs/next", f"run.branch_from={run.dir}")
    shutil.rmtree(run.dir)
    command(run, "chat", "runs/next@3", input="")


@pytest.mark.slow
def test_every_command_takes_a_run_or_a_checkpoint(parent, run, monkeypatch):
    outputs = []
    for number, name in enumerate(["/model", "", "@6", "/checkpoints/step-00000006/", "@2"]):
        out, options = run.home / f"{number}.jsonl", ["--temperature=0", "--max-new-tokens=16"]
        command(run, "generate", f"{parent.dir}{name}", "prompts.jsonl", f"--out={out}", *options)
        outputs.append(out.read_text())
    assert len(set(outputs[:4])) == 1
    assert outputs[4] != outputs[0]
    assert not list(run.home.rglob("*.safetensors"))

    monkeypatch.chdir(run.home)
    with library.connect(f"{parent.dir}@6") as session:
        session.export("connected")
    weights = [
        folder / "model.safetensors" for folder in (run.home / "connected", parent.dir / "model")
    ]
    torch.testing.assert_close(*map(load_file, weights), atol=0, rtol=0)


@pytest.mark.slow
def test_a_reward_models_run_scores(tmp_path, tiny, addresses):
    pairs = [{"prompt": "the", "chosen": f" {c}", "rejected": " z"} for c in "abcd"]
    run = Run(tmp_path, tiny(), addresses, pairs)
    run.train("algorithm=reward-model", "rewards=[]", "train.batch_size=2")
    write_lines(tmp_path / "answers.jsonl", [{"prompt": "the", "response": " a"}])
    for out, name in enumerate(["runs/tiny/model", "runs/tiny@4"]):
        command(run, "score", name, "answers.jsonl", f"--out={out}.jsonl")
    assert read_lines(tmp_path / "0.jsonl") == read_lines(tmp_path / "1.jsonl")
    policy = Run(tmp_path / "policy", tiny(), addresses)
    policy.train(f"rewards=[{{model='{run.dir}'}}]", "algorithm=ppo", f"model.critic={run.dir}@4")
    assert "reward/tiny" in policy.metrics[0]


@pytest.mark.slow
def test_stages_resume_from_their_store_in_another_folder(run):
    stages = "[stages.first]\n[stages.second]\nmodel.name = 'stage:first'\n"
    run.config.write_text(run.config.read_text() + stages)
    run.train("run.store=backup", "train.steps=2")
    longer = "run.store=backup", "train.steps=2", "stages.second.train.steps=3"
    assert "resuming after step 2" in run.train(*longer, "run.dir=fresh", "--dry-run").stdout
    shown = run.train(*longer, "run.dir=fresh").stdout
    assert "already taken its 2 steps" in shown
    run.train(*longer[1:])
    weights = [
        run.home / f"{place}/second/model/model.safetensors" for place in ("backup", "fresh")
    ]
    weights.append(run.dir / "second/model/model.safetensors")
    assert len({path.read_bytes() for path in weights}) == 1


@pytest.mark.slow
def test_a_stored_adapter_names_its_base_on_the_new_machine(tmp_path, tiny, addresses):
    settings = f"run.store={tmp_path}/backup", "model.lora_rank=2", "model.save=adapter"
    for name in ("old", "new"):
        shutil.rmtree(tmp_path / "old", ignore_errors=True)
        run = Run(tmp_path / name, "base", addresses)
        shutil.copytree(tiny(), run.home / "base")
        run.train(*settings)
    assert "resuming after step 4" in run.stdout
    adapter = json.loads((run.dir / "model/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == str(run.home / "base")
    run.train("run.dir=next", f"model.name={run.dir}")
    run.train(*settings[1:], "run.dir=branch", f"run.branch_from={run.dir}", "train.steps=5")


@pytest.mark.slow
def test_a_checkpoint_is_evaluated_as_its_model_is(parent, run):
    options = ["--suite=reward", "--data=prompts.jsonl", f"--reward={REWARDS}:letters"]
    options += ["--max-new-tokens=8", "--temperature=1"]
    for out, name in enumerate([parent.dir, f"{parent.dir}@6"]):
        command(run, "eval", name, *options, f"--out={out}.json")
    results = [json.loads((run.home / f"{out}.json").read_text())["prompts"] for out in (0, 1)]
    assert results[0] == results[1]
    assert not list(run.home.rglob("*.safetensors"))
