"""The flags that all training commands have."""

import os

from quartet_openrlhf.scripts.flags import Flags, real
from quartet_openrlhf.scripts.names import OPTIMIZER

_RATES = {
    "train_sft": 5e-6,
    "train_kd": 5e-6,
    "train_rm": 9e-6,
    "train_dpo": 1e-5,
    "train_kto": 1e-5,
}


def model(flags: Flags) -> None:
    flags.set("model.name", flags.path(flags.need("model.model_name_or_path"), may_be_id=True))
    # bfloat16 is what `auto` takes on a GPU.
    precisions = {"bf16": "auto", "fp16": "float16"}
    flags.set("model.precision", flags.choice("ds.param_dtype", precisions))
    flags.set("train.router_coef", flags.get("model.aux_loss_coef", 0.0) or None)
    decay = flags.get("train.ema_beta", 0.992) if flags.on("train.enable_ema") else None
    flags.set("train.ema_decay", decay)
    flags.excuse("ds.value_head_prefix", "a checkpoint's head is found by itself")


def adapter(flags: Flags) -> None:
    flags.set("model.four_bit", flags.on("ds.load_in_4bit") or None)
    if rank := flags.get("ds.lora.rank", 0):
        flags.set("model.lora_rank", rank)
        flags.set("model.lora_alpha", flags.get("ds.lora.alpha", 16.0))
        targets = flags.many("ds.lora.target_modules", str, [])
        flags.set("model.lora_targets", [] if targets == ["all-linear"] else targets)
        flags.set("model.save", "adapter")
        if (dropout := flags.get("ds.lora.dropout", 0.0)) and flags.program == "train_ppo_ray":
            flags.refuse(
                "ds.lora.dropout", "in RL dropout is always off, so that ratios start at 1"
            )
        elif dropout:
            flags.set("model.lora_dropout", dropout)


def optimizer(flags: Flags) -> None:
    if flags.get("optim", "adam") != "adam":
        flags.refuse(
            "optim", 'Muon has AdamW\'s rate here; drop it, and set train.optimizer = "muon"'
        )
    flags.set("train.optimizer", "adamw")
    flags.set("train.learning_rate", flags.get("adam.lr", _RATES.get(flags.program, 1e-6)))
    for number in (1, 2):
        flags.set(f"train.adam_beta{number}", flags.pair("adam.betas", (0.9, 0.95))[number - 1])
    flags.set("train.adam_epsilon", flags.get("adam.eps", 1e-8))
    flags.set("train.weight_decay", flags.get("adam.weight_decay", 0.0))
    flags.set("train.max_grad_norm", flags.get("max_norm", 1.0))


def schedule(flags: Flags) -> None:
    shapes = {"cosine_with_min_lr": "cosine", "cosine": "cosine", "linear": "linear"}
    shapes |= {"constant": "constant", "constant_with_warmup": "constant"}
    flags.set("train.schedule", flags.choice("lr_scheduler", shapes))
    kind = flags.get("lr_scheduler", "cosine_with_min_lr")
    floor = flags.get("min_lr_ratio", 0.1) if kind == "cosine_with_min_lr" else 0.0
    flags.set("train.final_rate_share", floor)
    warmup = None if kind == "constant" else flags.get("lr_warmup_ratio", 0.03)
    flags.set("train.warmup_share", warmup)


def critics_optimizer(flags: Flags) -> None:
    """Refuses a critic's optimizer that differs from the actor's in more than its learning rate."""
    defaults = {"adam.betas": "0.9 0.95", "adam.eps": "1e-8", "adam.weight_decay": "0"}
    defaults |= {"lr_scheduler": "cosine_with_min_lr", "lr_warmup_ratio": "0.03"}
    defaults |= {"optim": "adam", "min_lr_ratio": "0.1", "max_norm": "1"}
    for name in (name for name in OPTIMIZER if name in defaults):
        kind = str if name in ("optim", "lr_scheduler") else real
        default = list(map(kind, defaults[name].split()))
        actors = flags.many(name, kind, default)
        # A flag without a role's prefix applies to both the actor and the critic.
        critics = flags.many(f"critic.{name}", kind, default if flags.is_actors(name) else actors)
        if critics != actors:
            why = f"the critic has the actor's optimizer; give it the same, with --critic.{name}"
            flags.refuse(f"critic.{name}" if f"critic.{name}" in flags else name, why)
        flags.forget()
        flags.excuse(f"critic.{name}", "the critic has the actor's")


def run(flags: Flags) -> None:
    if flags.is_known("ckpt.output_dir"):
        flags.set("run.dir", os.path.normpath(flags.folder / flags.get("ckpt.output_dir", "ckpt")))
    else:
        flags.excuse("ckpt.output_dir", "only running the script would tell it; see run.dir")
    flags.set("run.seed", flags.get("train.seed", 42))
    if (every := flags.get("ckpt.save_steps", -1)) < 1:
        flags.excuse("ckpt.save_steps", "checkpoints are always written")
    flags.set("train.checkpoint_every", every if every > 0 else None)
    flags.set("train.keep_checkpoints", flags.get("ckpt.max_num", 3))
    # The key is never read, so that it cannot end up in a config.
    trackers = {"wandb": "logger.wandb.key", "tensorboard": "logger.tensorboard_dir"}
    used = [tracker for tracker, name in trackers.items() if flags.mention(name)]
    flags.set("run.log_to", used or None)
    if "wandb" in used:
        flags.notes.append("W&B takes its key from WANDB_API_KEY or `wandb login`.")
