"""The commands that learn from a data set."""

from quartet_openrlhf.scripts import data
from quartet_openrlhf.scripts.flags import Flags


def sizes(flags: Flags) -> None:
    paired = flags.program in ("train_rm", "train_dpo")
    flags.set("data.max_length", flags.get("data.max_len", 512 if paired else 2048))
    flags.set("train.batch_size", flags.get("train.batch_size", 128))
    default_epochs = 2 if flags.program == "train_sft" else 1
    flags.set("train.epochs", flags.get("train.max_epochs", default_epochs))


def sft(flags: Flags) -> None:
    flags.set("algorithm", "sft")
    data.exchanges(flags)


def reward_model(flags: Flags) -> None:
    flags.set("algorithm", "reward-model")
    # OpenRLHF's other loss is the same function, without the margin.
    sigmoid = flags.get("model.loss_type", "sigmoid") == "sigmoid"
    has_margin = flags.on("model.margin_loss_enable") and sigmoid
    flags.set("data.margin_key", "margin" if has_margin else "")
    data.pairs(flags)
    flags.notes.append("Scores are not normalised; data.reference centres them.")


def dpo(flags: Flags) -> None:
    flags.set("algorithm", "ipo" if flags.on("model.ipo_enable") else "dpo")
    flags.set("train.beta", flags.get("model.beta", 0.1))
    if "model.ipo_enable" not in flags:
        flags.set("train.label_smoothing", flags.get("model.label_smoothing", 0.0))
    flags.set("train.nll_coef", flags.get("model.nll_loss_coef", 0.0))
    reference = flags.get("ref.model_name_or_path", "")
    flags.set("model.reference", flags.path(reference, may_be_id=True) if reference else None)
    data.pairs(flags)


def kto(flags: Flags) -> None:
    flags.set("algorithm", "kto")
    flags.set("train.beta", flags.get("model.beta", 0.01))
    for kind in ("desirable", "undesirable"):
        flags.set(f"train.{kind}_weight", flags.get(f"{kind}_loss_weight", 1.0))
    flags.set("data.label_key", flags.get("data.label_key", "label"))
    data.exchanges(flags)


def distill(flags: Flags) -> None:
    flags.set("algorithm", "distill")
    flags.set("model.teacher", flags.path(flags.need("teacher_model"), may_be_id=True))
    flags.set("train.distill_coef", flags.get("kd_coef", 0.4))
    flags.set("train.distill_top_k", 1024)
    flags.notes.append("Beyond the teacher's 1,024 likeliest tokens, the rest count as one.")
    data.exchanges(flags)


def process_reward_model(flags: Flags) -> None:
    flags.set("algorithm", "process-reward-model")
    flags.set("data.steps_key", flags.get("data.input_key", "input"))
    flags.set("data.prompt_key", "")
    flags.set("data.step_labels_key", flags.get("data.label_key", "label"))
    for key in ("step_mark", "step_separator"):
        flags.set(f"data.{key}", flags.need("placeholder_token"))
    if len(verdicts := flags.many("reward_tokens", str, ["+", "-"])) != 2:
        flags.refuse("reward_tokens", "a step is good or bad, so there must be two")
    flags.set("data.step_verdicts", verdicts)
    flags.notes.append(
        "Steps are judged by a new head with two outputs, not by two tokens' logits."
    )


PROGRAMS = {
    "train_sft": sft,
    "train_rm": reward_model,
    "train_dpo": dpo,
    "train_kto": kto,
    "train_kd": distill,
    "train_prm": process_reward_model,
}
