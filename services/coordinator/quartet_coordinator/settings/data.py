"""The settings for data sets."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from quartet_coordinator.settings.section import Auto, Count, Positive, Section, Text


class DatasetConfig(Section):
    """Each table adds a data set. Its keys default to `[data]`'s, except the files and `weight`."""

    train: Text | None = None
    """The training data: a file, a folder or a hub data set."""
    eval: Text | None = None
    """The held-out data: a file, a folder or a hub data set."""
    reference: Text | None = None
    """Prompts and answers that calibrate a new reward model: its mean score on them becomes 0."""
    subset: Text | None = None
    """The configuration of a hub data set."""
    subfolder: Text | None = None
    """The folder to read within a hub data set."""
    split: Text = "train"
    """The split of a folder or a hub data set to train on."""
    eval_split: Text = "auto"
    """The split of `eval` to read. `auto` is `validation` or `test`, if the data has splits."""
    rows: Count | None = None
    """Read at most this many rows of `train`."""
    eval_rows: Count | None = None
    """Read at most this many rows of `eval` and of `reference`."""
    weight: Positive | None = None
    """This data set's relative share of a blend. Without weights, each row counts once."""
    environment: Text | None = None
    """`FILE.py:NAME` of the environment for these rows, in place of `environment.function`."""
    prompt_key: str = "prompt"
    """The field with the prompt, as text or chat messages. `a.b` and `a.0` name nested fields. Set
    it to `""` if the pairs or steps already include their prompt.
    """
    prompt_template: Text | None = None
    """Builds the prompt from fields, as in `"{title}: {info.post}"`."""
    shorten: Text | None = None
    """The field of `prompt_template` whose last lines are cut to fit `max_prompt_tokens`."""
    images_key: Text | None = None
    """The field with the prompt's [images](images.md), for a vision-language model."""
    images_folder: Text | None = None
    """The folder that image paths are relative to. By default, the data file's folder."""
    response_key: Text = "response"
    """The field with the response to learn or to score."""
    messages_key: Text = "messages"
    """The field with a whole conversation, for rows that have no response field."""
    system_key: str = "system"
    """The field with the row's system message. Empty to read none."""
    tools_key: str = "tools"
    """The field with the row's tool schemas, as a list or as JSON text. Empty to read none."""
    text_key: Text = "text"
    """The field with plain text to learn, for rows that have neither a response nor messages."""
    label_key: Text = "label"
    """The field with the [label](data.md) for scorers. For `kto`, whether the response is good."""
    chosen_key: Text = "chosen"
    """The field with the better response, or with a whole transcript."""
    rejected_key: Text = "rejected"
    """The field with the worse response, or with a whole transcript."""
    choice_key: Text | None = None
    """A field that says whether `chosen_key` or `rejected_key` holds the better response."""
    choices: Annotated[list[int | str], Field(min_length=2, max_length=2)] = [0, 1]
    """The `choice_key` values that prefer the first and the second response. Ties are left out."""
    margin_key: str = "margin"
    """The field with the gap that a reward model should learn between a pair's two scores."""
    head: Text = "reward"
    """The reward model's head that these pairs train."""
    head_key: Text | None = None
    """A field that names the head for each pair."""
    steps_key: Text = "steps"
    """The field with a solution's steps, as a list."""
    step_mark: Text | None = None
    """If the steps are one text instead of a list, the string that ends each step."""
    step_verdicts: Annotated[list[Text], Field(min_length=2, max_length=2)] = ["+", "-"]
    """The labels of a good and of a bad step, if the labels are text."""
    step_labels_key: Text = "labels"
    """The field with each step's label: whether the step is good, or the probability that it is."""
    first_error_key: Text | None = None
    """Instead of step labels, a field with the first bad step's number, or null if none is bad."""
    first_step: Literal[0, 1] = 0
    """Whether `first_error_key` counts the steps from 0 or from 1."""
    score_key: Text = "score"
    """For `conditional-sft` without `[[rewards]]`, the field with the response's score."""

    @property
    def prompt_fields(self) -> list[str]:
        """Returns the fields that the prompt is made from, in lower case."""
        named = re.findall(r"{([^{}]+)}", self.prompt_template or f"{{{self.prompt_key}}}")
        return [key.casefold() for key in named]

    def is_set(self, setting: str) -> bool:
        return bool(getattr(self, setting) != DatasetConfig.model_fields[setting].default)


class DataConfig(DatasetConfig):
    """[Data](data.md) describes the formats, and what each method reads."""

    blend: list[DatasetConfig] = []
    blend_rows: Count | None = None
    """Train on at most this many of the blend's rows."""
    held_out: Count | Annotated[float, Field(gt=0, lt=1)] | None = None
    """Hold out this number or share of the training rows. No prompt ends up in both sets."""
    chat: bool | Auto = "auto"
    """Wrap text in the model's chat template. `auto` does so if the model has one."""
    chat_template: Text | None = None
    """A chat template to use and save in place of the model's: a `.jinja` file, or `plain`."""
    opening_tokens: bool = True
    """Start plain text with the special tokens that the tokenizer adds there, such as BOS."""
    system_prompt: Text | None = None
    """A system message for each conversation that has none."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    template_errors: Literal["stop", "drop"] = "stop"
    """Whether a row that a chat template cannot render is an error, or is left out and counted."""
    response_prefix: str = ""
    """A prefix, such as a space, that is added to each response that does not start with it."""
    step_separator: Text = "\n"
    """The text after each step for a process reward model, which later splits responses at it."""
    condition: Text = " <rm_score>: {score:.2f} "
    """The text that `conditional-sft` appends to each prompt, with the score filled in."""
    train_on: Literal["auto", "last", "assistant", "all"] = "auto"
    """The tokens to train on. `auto` is the response, or a conversation's assistant turns."""
    max_prompt_tokens: Count | None = None
    """The most tokens in a prompt. `shorten`, or else `overlong`, handles a longer one."""
    max_image_pixels: Count | None = None
    """A larger image is scaled down to this many pixels before the model's processor gets it."""
    max_length: Annotated[int, Field(ge=2)] | Auto = "auto"
    """The most tokens in a prompt and its response. `auto` is the model's context."""
    overlong: Literal["drop", "cut"] = "drop"
    """Whether an overlong row is dropped or cut. Cutting removes the end of an example, and the
    start of a prompt to sample from. Both cases are counted.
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
