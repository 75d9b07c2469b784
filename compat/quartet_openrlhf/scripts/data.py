"""The flags for data sets and their fields."""

from typing import Any

from quartet_openrlhf.scripts.flags import Flags, real

_EVAL_ON_TRAIN = ("train_ppo_ray", "train_sft", "train_rm")


def _sources(flags: Flags, name: str, part: str) -> list[dict[str, Any]]:
    sources = []
    for entry in flags.need(name).split(","):
        path, _, subfolder = (piece.strip() for piece in entry.partition("@"))
        if path.endswith(".py"):
            flags.refuse(name, "`datasets` no longer runs loading scripts; save the rows as a file")
        sources.append({part: flags.path(path), **({"subfolder": subfolder} if subfolder else {})})
    return sources


def sets(flags: Flags) -> None:
    sources = _sources(flags, "data.dataset", "train")
    if shares := flags.get("data.dataset_probs", ""):
        try:
            pairs = zip(sources, map(real, shares.split(",")), strict=True)
            sources = [source | {"weight": weight} for source, weight in pairs]
        except ValueError:
            flags.refuse("data.dataset_probs", "it takes a number for each data set")
    if is_blend := len(sources) > 1 or "subfolder" in sources[0]:
        flags.set("data.blend", sources)
    else:
        flags.set("data.train", sources[0]["train"])
    held_out = _sources(flags, "eval.dataset", "eval") if flags.get("eval.dataset", "") else []
    if len(held_out) == 1 and "subfolder" not in held_out[0]:
        flags.set("data.eval", held_out[0]["eval"])
    elif held_out:
        flags.set("data.blend", sources + held_out if is_blend else held_out)
    flags.set("data.split", flags.get("data.dataset_split", "train"))
    default_rows = 10**8 if flags.program == "train_ppo_ray" else 10**6
    max_rows = min(flags.get("data.max_samples", default_rows), 2**31 - 1)
    flags.set("data.rows", max_rows)
    flags.set("data.blend_rows", max_rows if len(sources) > 1 else None)
    if held_out:
        default_split = "train" if flags.program in _EVAL_ON_TRAIN else "test"
        flags.set("data.eval_split", flags.get("eval.split", default_split))
        capped = flags.program in ("train_ppo_ray", "train_dpo")
        flags.set("data.eval_rows", max_rows if capped else None)
        flags.set("eval.every", max(0, flags.get("eval.steps", -1)) or None)


def text(flags: Flags) -> None:
    flags.set("data.chat", flags.on("data.apply_chat_template"))
    flags.set("data.opening_tokens", False)
    flags.set("data.overlong", "cut")
    if "data.apply_chat_template" in flags:
        # This is the template's text. `convert._write` moves it into a file.
        flags.set("data.chat_template", flags.get("data.tokenizer_chat_template", "") or None)


def prompt(flags: Flags, key: str, default_template: str = "") -> None:
    """Sets the prompt's field or template. Call it right after reading the flag that gave `key`."""
    is_chat = "data.apply_chat_template" in flags
    template = "" if is_chat else flags.get("data.input_template", default_template)
    if key and "{}" in template:
        flags.set("data.prompt_template", template.replace("{}", f"{{{key}}}"))
    else:
        flags.set("data.prompt_key", key)
        flags.excuse("data.input_template", "OpenRLHF ignores it here too")


def exchanges(flags: Flags) -> None:
    """Translates the prompt's and the response's fields for SFT, distillation and KTO."""
    chat, key = "data.apply_chat_template" in flags, "data.input_key"
    output = flags.get("data.output_key", "output" if flags.program == "train_kd" else "")
    if flags.on("model.pretrain_mode_enable"):
        flags.set("data.text_key", flags.get(key, "input"))
        flags.set("data.chat", False)
        flags.excuse("data.output_key", "pre-training reads only the input")
        return
    if output:
        flags.set("data.response_key", output)
        prompt(flags, flags.get(key, "input"), "User: {}\nAssistant: ")
    elif chat:
        flags.set("data.messages_key", flags.get(key, "input"))
    else:
        flags.refuse("data.output_key", "without it or a chat template, there is no response")
    if chat and flags.program != "train_kto":
        flags.set("data.train_on", "assistant" if flags.on("data.multiturn") else "last")


def pairs(flags: Flags) -> None:
    prompt(flags, flags.get("data.prompt_key", ""))
    flags.set("data.chosen_key", flags.get("data.chosen_key", "chosen"))
    flags.set("data.rejected_key", flags.get("data.rejected_key", "rejected"))
