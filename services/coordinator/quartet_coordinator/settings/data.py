"""The settings for data sets."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from quartet_coordinator.settings.section import Auto, Count, Positive, Section, Text


class DatasetConfig(Section):
    """Further data sets. Each takes what it leaves out from `[data]`, but files and weight."""

    train: Text | None = None
    """A file, a folder or a hub data set."""
    eval: Text | None = None
    """Held-out data, likewise."""
    reference: Text | None = None
    """Prompts and answers on which a new reward model's score is to average 0."""
    subset: Text | None = None
    """The configuration of a hub data set."""
    subfolder: Text | None = None
    """Or the folder within it."""
    split: Text = "train"
    """The part of a folder or a hub data set to train on."""
    eval_split: Text = "auto"
    """The part to hold out. `auto` is `validation` or `test`, if there are parts."""
    rows: Count | None = None
    """Read only so many rows of `train`."""
    eval_rows: Count | None = None
    """Read only so many rows of `eval` and of `reference`."""
    weight: Positive | None = None
    """Its share of a blend, relative to the others'. Without weights, each row counts once."""
    environment: Text | None = None
    """`FILE.py:NAME` of the environment for these rows, in place of `environment.function`."""
    prompt_key: str = "prompt"
    """The field with the prompt: text, or chat messages. `a.b` and `a.0` reach into a field.
    Empty if pairs or steps hold their prompt themselves.
    """
    prompt_template: Text | None = None
    """Builds the prompt from fields, as in `"{title}: {info.post}"`."""
    shorten: Text | None = None
    """A field of that template that loses lines from its end, to fit `max_prompt_tokens`."""
    images_key: Text | None = None
    """The field with the prompt's [images](images.md), for a vision-language model."""
    images_folder: Text | None = None
    """Where their paths start. By default, the data file's folder."""
    response_key: Text = "response"
    """The field with the response to learn or to score."""
    messages_key: Text = "messages"
    """Without a response, the field with a whole conversation."""
    system_key: str = "system"
    """The field with the row's system message. Empty to read none."""
    tools_key: str = "tools"
    """The field with its tools' schemas, as a list or as JSON text. Empty to read none."""
    text_key: Text = "text"
    """Without either, the field with plain text to learn."""
    label_key: Text = "label"
    """The field whose value goes to the scorers. For `kto`, whether the response is desirable."""
    chosen_key: Text = "chosen"
    """The field with the better response, or with a whole transcript."""
    rejected_key: Text = "rejected"
    """The field with the worse one."""
    choice_key: Text | None = None
    """A field that says which of those two is better, if that varies."""
    choices: Annotated[list[int | str], Field(min_length=2, max_length=2)] = [0, 1]
    """Its values for the first and for the second. A row with another is a tie, and is left out."""
    margin_key: str = "margin"
    """If a pair has this field, a reward model learns to separate the two by so much."""
    head: Text = "reward"
    """The reward model's head that these pairs train."""
    head_key: Text | None = None
    """A field that names the head for each pair."""
    steps_key: Text = "steps"
    """The field with a solution's steps, as a list."""
    step_mark: Text | None = None
    """If they are one text, what ends each."""
    step_verdicts: Annotated[list[Text], Field(min_length=2, max_length=2)] = ["+", "-"]
    """The labels of a good and of a bad step, if those are text."""
    step_labels_key: Text = "labels"
    """The field that says of each step whether it is good, or how likely that is."""
    first_error_key: Text | None = None
    """In its place, a field with the first bad step's number, or null if there is none."""
    first_step: Literal[0, 1] = 0
    """The number of the first step in that field."""
    score_key: Text = "score"
    """For `conditional-sft` without `[[rewards]]`, the field with the response's score."""

    @property
    def prompt_fields(self) -> list[str]:
        """The fields that the prompt is made from, in lower case."""
        named = re.findall(r"{([^{}]+)}", self.prompt_template or f"{{{self.prompt_key}}}")
        return [key.casefold() for key in named]

    def is_set(self, setting: str) -> bool:
        return bool(getattr(self, setting) != DatasetConfig.model_fields[setting].default)


class DataConfig(DatasetConfig):
    """[Data](data.md) describes the formats, and what each method reads."""

    blend: list[DatasetConfig] = []
    blend_rows: Count | None = None
    """Train on only so many of the blend's rows."""
    held_out: Count | Annotated[float, Field(gt=0, lt=1)] | None = None
    """Hold out this number or share of the training rows. No prompt is on both sides."""
    chat: bool | Auto = "auto"
    """Wrap text in the model's chat template. `auto` does so if it has one."""
    chat_template: Text | None = None
    """In place of the model's: a `.jinja` file, or `plain`. It is saved with the result."""
    opening_tokens: bool = True
    """Open plain text with the special tokens that the tokenizer puts there, such as BOS."""
    system_prompt: Text | None = None
    """A system message for each conversation that has none."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    template_errors: Literal["stop", "drop"] = "stop"
    """Whether a row that a chat template cannot show is an error, or is left out and counted."""
    response_prefix: str = ""
    """Put before each response that does not start with it, such as a space."""
    step_separator: Text = "\n"
    """Ends each step for a process reward model, which later splits responses at it."""
    condition: Text = " <rm_score>: {score:.2f} "
    """What `conditional-sft` adds to each prompt."""
    train_on: Literal["auto", "last", "assistant", "all"] = "auto"
    """The tokens with a loss. `auto` is the response, or all assistant turns of a conversation."""
    max_prompt_tokens: Count | None = None
    """A row whose prompt is longer is shortened, or else treated as `overlong` says."""
    max_image_pixels: Count | None = None
    """A larger image is scaled down to so many, before the model's processor gets it."""
    max_length: Annotated[int, Field(ge=2)] | Auto = "auto"
    """The most tokens in a prompt and its response. `auto` is the model's context."""
    overlong: Literal["drop", "cut"] = "drop"
    """Whether a longer example is left out or loses its end, and a prompt to sample from its
    start. Either is counted.
    """
    shuffle: bool = True
    """Take the rows in a new random order in each epoch."""

    @property
    def sources(self) -> list[DatasetConfig]:
        return [self, *self.blend]

    @property
    def has_images(self) -> bool:
        return any(source.images_key for source in self.sources)

    @property
    def holds_out(self) -> bool:
        return bool(self.held_out or any(source.eval for source in self.sources))
