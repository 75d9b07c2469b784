"""Checks for settings that are each valid, but conflict with each other."""

import ast
import itertools
import os
import re
from collections.abc import Iterator
from importlib.util import find_spec

from quartet.errors import InputError
from quartet.functions import FunctionFile
from quartet.layouts import engine_arguments_obstacle
from quartet.rpc.network import split_address
from quartet.v1.trainer_pb2 import HEAD_POLICY, HEAD_REWARD
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.settings.agents import EnvironmentConfig, environment_title
from quartet_coordinator.settings.deployment import GpusConfig, RayConfig
from quartet_coordinator.settings.model import ModelConfig
from quartet_coordinator.settings.rewards import ShapingConfig
from quartet_coordinator.settings.schema import Config

# A check yields pairs of a condition and the error to raise if that condition holds.
Faults = Iterator[tuple[object, str]]
_AUTO_PRECISION = 'leave model.precision at "auto", which is bfloat16 where the GPU has it'


def check_config(config: Config, algorithm: Algorithm, job: str) -> None:
    faults = [
        _placement_faults(config),
        _large_model_faults(config, trains=job in ("train", "session")),
        _agent_faults(config, algorithm, job),
        _image_faults(config, algorithm),
    ]
    if job == "train":
        method_faults = _sampling_faults if algorithm.samples else _supervised_faults
        faults += [_training_faults(config, algorithm), method_faults(config, algorithm)]
    for wrong, reason in itertools.chain(*faults):
        if wrong:
            raise InputError(reason)
    for file in map(FunctionFile.read, config.function_files):
        try:
            ast.parse(file.source)
        except (SyntaxError, ValueError) as error:
            line = getattr(error, "lineno", 1)
            raise InputError(f"{file.path}, line {line}: {error.args[0]}") from error
    for _, address in config.services.addresses:
        split_address(address)


def _sampling_faults(config: Config, algorithm: Algorithm) -> Faults:
    name, train, rollout = algorithm.name, config.train, config.rollout
    alone = rollout.samples_per_prompt < 2
    yield (
        algorithm.compares_samples and alone,
        f"{name} compares the responses to a prompt, so "
        "rollout.samples_per_prompt must be 2 or more",
    )
    if rollout.filter == "equal":
        yield alone, 'rollout.filter = "equal" would drop every group of one sample'
    low, high = rollout.filter_range
    yield low >= high, "rollout.filter_range must go from low to high"
    yield (
        not (config.rewards or all(config.environments or [""]))
        and (not algorithm.has_teacher or rollout.filter != "none"),
        "there is no [[rewards]] table, so there is nothing to learn from or filter by",
    )
    yield (
        train.steps and train.critic_warmup >= train.steps,
        "train.critic_warmup takes all of train.steps, so the policy would never learn",
    )
    yield (
        train.kl_coef and train.kl_in == "loss" and train.kl_estimator == "k1",
        "k1 in the loss has a gradient of 0 on average; use k2 or k3, or move it to the reward",
    )
    yield train.kl_target and not train.kl_coef, "train.kl_target scales train.kl_coef, which is 0"
    yield (
        train.kl_coef and train.kl_in == "score" and algorithm.has_teacher,
        f'{name} does not learn from the score; set train.kl_in to "loss" or "reward"',
    )
    yield (
        train.ratio == "sequence" and (algorithm.has_critic or algorithm.has_teacher),
        f"{name} gives each token its own advantage, which a ratio per sequence would average away",
    )
    if not algorithm.discounts:
        yield train.gamma < 1, f"{name} does not discount rewards, so train.gamma must be 1"
    episodes = rollout.prompts_per_step * rollout.samples_per_prompt
    yield train.mini_batches > episodes, "train.mini_batches is more than the episodes of a step"


def _supervised_faults(config: Config, algorithm: Algorithm) -> Faults:
    name, objective = algorithm.name, algorithm.objective
    assert objective is not None
    is_policy = objective.head == HEAD_POLICY
    yield (
        config.rewards and not objective.conditions,
        f"{name} learns from its data, not from [[rewards]]; to watch one, use [[eval.rewards]]",
    )
    yield (
        config.data.train_on != "auto" and (objective.needs_reference or not is_policy),
        f"{name} compares or scores whole responses, so data.train_on does not apply",
    )
    yield config.shaping != ShapingConfig(), f"{name} samples nothing, so [shaping] does not apply"
    yield (
        config.eval.rewards and not is_policy,
        f"{name} trains no policy, so [[eval.rewards]] have nothing to score",
    )


def _training_faults(config: Config, algorithm: Algorithm) -> Faults:
    name, head, train, data = algorithm.name, algorithm.head, config.train, config.data
    yield not any(s.train for s in data.sources), "data.train: missing"
    yield algorithm.has_teacher and not config.model.teacher, f"{name} needs model.teacher"
    yield config.model.teacher and not algorithm.has_teacher, f"{name} has no use for model.teacher"
    yield (
        (config.model.critic or train.critic_warmup) and not algorithm.has_critic,
        f"{name} has no critic, so model.critic and train.critic_warmup do not apply",
    )
    yield (
        (config.eval.rewards or (config.eval.every and not config.eval.suites))
        and not data.holds_out,
        "[eval] needs held-out data, from data.eval or data.held_out",
    )
    yield (
        any(s.reference for s in data.sources) and head != HEAD_REWARD,
        f"data.reference is for a reward model's offset, and {name} trains none",
    )
    is_weighted = {source.weight is not None for source in data.sources if source.train}
    yield len(is_weighted) > 1, "give every training set of a blend a weight, or none"
    yield (
        any(s.shorten and not (s.prompt_template and data.max_prompt_tokens) for s in data.sources),
        "data.shorten needs data.prompt_template and data.max_prompt_tokens",
    )
    yield (
        not re.fullmatch(r"[^{}]*\{score(:\+?\.\df)?\}[^{}]*", data.condition),
        "data.condition should hold the score once, as {score} or {score:.2f}",
    )
    yield (
        config.eval.suites and head != HEAD_POLICY,
        f"{name} trains no policy, so [[eval.suites]] have nothing to examine",
    )
    for kind in set(config.alerts.stop) & set(config.alerts.ignore):
        yield True, f"{kind} is in both alerts.stop and alerts.ignore"
    for tracker in config.run.log_to:
        yield not find_spec(tracker), f"run.log_to needs Quartet's `{tracker}` extra"
    titles = [reward.title for reward in config.scorers]
    taken = {"reward", "response_length", "loss", "accuracy", "nll", "before", "ungraded"}
    taken &= {reward.title for reward in config.eval.rewards}
    suites = [suite.title for suite in config.eval.suites]
    for title in suites:
        is_taken = [*suites, *titles, "before", "held-out", "examples"].count(title) > 1
        yield is_taken, f"give the suite {title} a `name` of its own"
    for title in titles:
        is_taken = titles.count(title) > 1 or title == "mean" or title in taken
        yield is_taken, f"give the reward {title} a `name` of its own"


def _agent_faults(config: Config, algorithm: Algorithm, job: str) -> Faults:
    names = [model.name for model in config.frozen]
    judges = [*(r.judge for r in config.scorers), *(s.judge for s in config.eval.suites)]
    yield job == "generate" and config.scorers, "nothing is scored here, so rewards do not apply"
    yield len(set(names)) < len(names), "give each [[frozen]] model a name of its own"
    for judge in filter(None, judges):
        yield judge not in names, f"the judge {judge} needs a [[frozen]] table with that name"
    yield (
        config.environments and not (algorithm.samples and job == "train"),
        f"{algorithm.name if job == 'train' else job} plays no episodes, so an "
        "environment does not apply",
    )
    if not config.environments:
        yield config.environment != EnvironmentConfig(), "[environment] needs a function"
    titles = [*map(environment_title, config.environments), *(r.title for r in config.scorers)]
    for title in map(environment_title, config.environments):
        yield (
            titles.count(title) > 1 or title == "mean",
            f"rename the environment {title}, whose metrics would share that name with others",
        )
    yield (
        config.environment.turn_discount < 1 and algorithm.discounts,
        f"{algorithm.name} discounts by token; use train.gamma for environment.turn_discount",
    )


def _image_faults(config: Config, algorithm: Algorithm) -> Faults:
    name, objective, train = algorithm.name, algorithm.objective, config.train
    if not config.data.has_images:
        is_set = config.model.freeze_vision or config.data.max_image_pixels
        yield is_set, "model.freeze_vision and data.max_image_pixels need data.images_key"
        return
    if objective:
        yield objective.head != HEAD_POLICY or objective.conditions, f"{name} takes no images"
    yield config.data.train_on == "all", 'data.train_on = "all" would train on the images\' tokens'
    yield config.environments, "an environment takes no images; use [[rewards]]"
    yield (
        train.model_parallel_size > 1 or config.rollout.speculate,
        "train.tensor_parallel, train.sequence_parallel and rollout.speculate cannot go with "
        "images; ZeRO-3 and rollout.tensor_parallel divide a large model",
    )


def _placement_faults(config: Config) -> Faults:
    ray = config.ray
    yield (
        not ray.address and ray != RayConfig(),
        "[ray] needs an address: the head's HOST:PORT, or \"auto\" on one of the cluster's nodes",
    )
    yield (
        ray.pools
        and not config.gpus.trainer
        and "auto" in (config.train.ranks, config.rollout.replicas),
        "with ray.pools, give train.ranks and rollout.replicas, which say how much of each to take",
    )
    yield ray.address == "local", "ray.address must name a cluster that is running"
    yield (
        config.placement.colocate is True and (ray.pools or config.gpus != GpusConfig()),
        "placement.colocate leaves no choice for ray.pools or [gpus]",
    )
    replicas = config.rollout.replicas
    yield (
        ray.max_replicas
        and (replicas == "auto" or replicas > ray.max_replicas or config.services.rollout),
        "ray.max_replicas needs rollout.replicas, which is the least, and no services.rollout",
    )
    yield (
        config.placement.sleep is True and config.rollout.max_staleness,
        "services that take turns cannot overlap; set rollout.max_staleness = 0, or leave "
        "placement.sleep open",
    )


def four_bit_faults(config: Config) -> Faults:
    """Checks a run whose weights model.four_bit quantises, or that are stored in 4 bits."""
    train, precision = config.train, config.model.precision
    yield precision == "float16", f"float16 cannot go with 4-bit weights; {_AUTO_PRECISION}"
    yield (
        train.tensor_parallel > 1 or train.zero_stage == 3 or train.offload == "all",
        "4-bit weights cannot be divided or offloaded; use train.zero_stage = 2, "
        'train.tensor_parallel = 1 and at most train.offload = "optimizer"',
    )


def _large_model_faults(config: Config, *, trains: bool) -> Faults:
    model, train, rollout = config.model, config.train, config.rollout
    # A run's folder stands for its `model/`.
    has_adapter = model.has_adapter or os.path.exists(f"{model.name}/model/adapter_config.json")  # noqa: PTH110
    keys = ("lora_alpha", "lora_targets", "lora_whole_modules", "lora_rslora", "lora_dropout")
    for key in (*keys, "save", "four_bit"):
        is_set = getattr(model, key) != ModelConfig.model_fields[key].default
        if is_set and (trains or key != "four_bit"):
            yield not has_adapter, f"model.{key} needs model.lora_rank, such as 16"
            yield not trains, f"model.{key} applies only to training"
    yield model.lora_rank and not trains, "model.lora_rank applies only to training"
    yield (
        model.precision == "float16" and train.tensor_parallel > 1,
        f"float16 cannot go with train.tensor_parallel; {_AUTO_PRECISION}",
    )
    if model.four_bit:
        yield from four_bit_faults(config)
    yield (
        train.offload == "all" and train.zero_stage not in ("auto", 3),
        'train.offload = "all" needs train.zero_stage = 3',
    )
    group = train.model_parallel_size
    if train.ranks != "auto":
        yield (
            train.ranks % group,
            f"train.tensor_parallel x train.sequence_parallel is {group}, which does not divide "
            f"{train.ranks} ranks; set train.ranks = {-(-train.ranks // group) * group}",
        )
    divided = rollout.tensor_parallel not in ("auto", 1) or rollout.pipeline_parallel > 1
    needs_vllm = divided or rollout.speculate or rollout.engine_args
    yield (
        rollout.engine == "torch" and needs_vllm,
        "rollout.tensor_parallel, pipeline_parallel, speculate and engine_args are vLLM's; set "
        'rollout.engine = "vllm"',
    )
    yield (
        model.four_bit and (needs_vllm or rollout.engine == "vllm"),
        'vLLM has no 4-bit NormalFloat weights; use rollout.engine = "torch", or plain LoRA',
    )
    obstacle = engine_arguments_obstacle(rollout.engine_args)
    yield obstacle, obstacle
