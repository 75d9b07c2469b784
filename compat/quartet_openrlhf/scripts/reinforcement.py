"""`train_ppo_ray`, which is all of OpenRLHF's reinforcement learning."""

from urllib.parse import urlsplit

from quartet.rpc.network import is_loopback
from quartet_openrlhf.scripts import common, data
from quartet_openrlhf.scripts.flags import Flags, real

_ESTIMATORS = {
    "gae": "ppo",
    "reinforce": "reinforce++",
    "reinforce_baseline": "reinforce++-baseline",
    "rloo": "rloo",
    "group_norm": "grpo",
    "dr_grpo": "dr-grpo",
}


def advantages(flags: Flags) -> None:
    flags.set("algorithm", name := flags.choice("algo.advantage.estimator", _ESTIMATORS))
    if name in ("ppo", "reinforce++"):
        flags.set("train.gamma", flags.get("algo.advantage.gamma", 1.0))
    if name.startswith(("ppo", "reinforce")):
        only_centres = flags.on("algo.advantage.no_std_norm")
        flags.set("train.whiten_advantages", "centre" if only_centres else True)
    low, high = flags.pair("reward.clip_range", (-10, 10))
    if low != -high:
        flags.refuse("reward.clip_range", "shaping.advantage_clip is the same on both sides")
    flags.set("shaping.advantage_clip", high)


def critic(flags: Flags) -> None:
    if flags.settings.get("algorithm") != "ppo":
        return
    remote = "reward.remote_url" in flags or "train.agent_func_path" in flags
    start = flags.get("critic.model_name_or_path", "")
    start = start or ("" if remote else flags.get("reward.model_name_or_path", "").split(",")[0])
    flags.set("model.critic", flags.path(start, may_be_id=True) if start else None)
    flags.set("train.gae_lambda", flags.get("algo.advantage.lambd", 1.0))
    flags.set("train.value_clip", flags.get("critic.value_clip", 0.5))
    flags.set("train.critic_learning_rate", flags.get("critic.adam.lr", 9e-6))
    # OpenRLHF counts steps from 0, and trains the actor only after the step with this number.
    flags.set("train.critic_warmup", max(0, flags.get("critic.freezing_steps", -1) + 1))
    common.critics_optimizer(flags)


def kl(flags: Flags) -> None:
    flags.set("train.kl_coef", coef := flags.get("algo.kl.init_coef", 0.01))
    if not coef:
        return
    flags.set("train.kl_in", "loss" if flags.on("algo.kl.use_loss") else "reward")
    estimator = flags.choice("algo.kl.estimator", {name: name for name in ("k1", "k2", "k3")})
    if estimator == "k1" and "algo.kl.use_loss" in flags:
        flags.refuse("algo.kl.use_loss", "k1 in the loss has no gradient on average; use k2 or k3")
    flags.set("train.kl_estimator", estimator)
    if target := flags.get("algo.kl.target", 0.0):
        flags.set("train.kl_target", target)
        flags.set("train.kl_horizon", flags.get("algo.kl.horizon", 10000))


def loss(flags: Flags) -> None:
    for key in ("ratio", "average"):
        unit = flags.choice("actor.policy_loss_type", {"ppo": "token", "gspo": "sequence"})
        flags.set(f"train.{key}", unit)
    for side, key in enumerate(("clip", "clip_high")):
        both = 0.2 if "actor.eps_clip_low_high" in flags else flags.get("actor.eps_clip", 0.2)
        flags.set(f"train.{key}", flags.pair("actor.eps_clip_low_high", (both, both))[side])
    flags.set("train.dual_clip", flags.get("actor.dual_clip", 0.0) or None)
    flags.set("train.entropy_coef", flags.get("actor.entropy_coef", 0.0))
    if not flags.on("algo.advantage.is_correction_enable"):
        flags.set("train.correction", "none")
        return
    if unit == "sequence":
        flags.refuse(
            "algo.advantage.is_correction_enable",
            "with gspo it takes the sampler for the old policy, and Quartet always weighs the two; "
            "drop it, and choose train.correction",
        )
    kinds = {"tis": "truncate", "icepop": "mask-tokens", "seq-mask-tis": "mask-sequences"}
    flags.set("train.correction", flags.choice("algo.advantage.is_correction_type", kinds))
    for side, key in enumerate(("low", "high")):
        # Until v0.9.0 there was only an upper bound.
        bounds = [0.0, *flags.many("algo.advantage.is_correction_threshold", real, (0.5, 5))][-2:]
        flags.set(f"train.correction_{key}", float(bounds[side]))


def batches(flags: Flags) -> None:
    flags.set("rollout.prompts_per_step", prompts := flags.get("rollout.batch_size", 1024))
    flags.set("rollout.samples_per_prompt", samples := flags.get("rollout.n_samples_per_prompt", 1))
    updates, rest = divmod(prompts * samples, max(1, flags.get("train.batch_size", 128)))
    flags.set("train.mini_batches", max(1, updates))
    if rest:
        flags.notes.append(
            f"A step's {prompts * samples} episodes make {max(1, updates)} equal updates."
        )
    flags.set("train.passes", flags.get("train.max_epochs", 1))
    flags.set("train.epochs", flags.get("train.num_episodes", 1))
    ahead = flags.get("train.async_queue_size", 1) if flags.on("train.async_enable") else None
    flags.set("rollout.max_staleness", ahead)


def sampling(flags: Flags) -> None:
    flags.set("rollout.temperature", flags.get("rollout.temperature", 1.0))
    flags.set("rollout.top_p", top_p := flags.get("rollout.top_p", 1.0))
    if top_p < 1:
        flags.notes.append(
            "top_p acts within the 512 likeliest tokens, and the loss allows for it."
        )
    if "eval.dataset" in flags:
        flags.set("eval.temperature", flags.get("eval.temperature", 0.6))
        flags.set("eval.samples_per_prompt", flags.get("eval.n_samples_per_prompt", 4))


def lengths(flags: Flags) -> None:
    older = {"prompt_max_len", "generate_max_len", "bf16", "flash_attn"}
    if any(map(flags.__contains__, older)) and "rollout.max_new_tokens" not in flags:
        flags.set("data.max_prompt_tokens", before := flags.get("prompt_max_len", 1024))
        flags.set("rollout.max_new_tokens", new := flags.get("generate_max_len", 1024))
        flags.set("data.max_length", total := flags.get("data.max_len", before + new))
    else:
        flags.set("data.max_length", total := flags.get("data.max_len", 2048))
        flags.set("rollout.max_new_tokens", new := flags.get("rollout.max_new_tokens", total))
        flags.set("data.max_prompt_tokens", total - (new if new < total else 1))
        if flags.is_flat and new == total:
            flags.notes.append(
                "Before v0.9.8 responses had 1,024 tokens; see rollout.max_new_tokens."
            )
    if "train.agent_func_path" in flags:
        flags.set("environment.max_tokens", total)
        flags.set("environment.max_turns", total)
    if buffer := flags.get("reward.overlong_buffer_len", 0.0):
        flags.set("shaping.overlong_share", buffer / max(1, new))
        flags.set("shaping.overlong_penalty", flags.get("reward.overlong_penalty_factor", 1.0))
    if "reward.stop_properly_penalty_coef" in flags and "train.agent_func_path" not in flags:
        coef = flags.get("reward.stop_properly_penalty_coef", 1.0)
        flags.set("shaping.unfinished_reward" if coef < 0 else "shaping.unfinished_scale", coef)


def prompts(flags: Flags) -> None:
    data.prompt(flags, flags.get("data.input_key", "input"))
    flags.set("data.label_key", flags.get("data.label_key", "") or None)
    if flags.get("data.max_images_per_prompt", 0):
        flags.set("data.images_key", flags.get("data.image_key", "images"))
        flags.set("data.images_folder", str(flags.folder))
        flags.set("model.freeze_vision", flags.on("actor.freeze_visual_encoder"))


def _scorers(flags: Flags) -> str:
    """Sets the scorers. Returns the name of the one that logs `scores`, if there is one."""
    if agent := flags.get("train.agent_func_path", ""):
        flags.set("environment.function", f"{flags.folder / agent}:AgentExecutor")
        return "AgentExecutor"
    if not (remote := flags.get("reward.remote_url", "")):
        names = flags.need("reward.model_name_or_path").split(",")
        tables = [{"model": flags.path(name, may_be_id=True)} for name in names]
        flags.set("rewards", [{**table, "name": f"model-{n}"} for n, table in enumerate(tables, 1)])
        return ""
    first, *others = remote.split(",")
    if others:
        flags.notes.append("As in OpenRLHF, only the first reward URL gets any samples.")
    table: dict[str, object] = {"function": f"{flags.folder / first}:reward_func"}
    if not first.endswith(".py"):
        try:
            url = urlsplit(first)
        except ValueError:
            flags.refuse("reward.remote_url", "it is neither a URL nor a .py file")
        if url.username or url.query:
            flags.refuse(
                "reward.remote_url", "it may hold a secret; take that out, and use token_env"
            )
        table = {"url": first, "timeout": 180.0}
        if url.scheme == "http" and not is_loopback(url.hostname or ""):
            table["plaintext"] = True
    flags.set("rewards", [table | {"name": "remote"}])
    return "remote"


def rewards(flags: Flags) -> None:
    source = _scorers(flags)
    if not source or "critic" in flags.settings.get("model", {}):
        flags.set("model.raw_scores", not flags.on("reward.normalize_enable"))
    if flags.on("algo.dynamic_filtering_enable"):
        flags.set("rollout.filter", "range")
        flags.set("rollout.filter_range", flags.pair("algo.dynamic_filtering_range", (0.0, 1.0)))
        flags.set("rollout.filter_by", f"{source}/scores" if source else None)


PARTS = [advantages, critic, kl, loss, batches, sampling, lengths, prompts, rewards]
