"""A run tokenises as it began, whatever the hub or the calendar does."""

import shutil
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.chat.dates import dated
from quartet.errors import InputError
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.storage.provenance import pin_hub_models, pinned
from tests.support.hub import FIRST, MODEL_ID, SECOND, publish
from tests.support.models import END_OF_TURN, EOS, TEMPLATE, make_tokenizer


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny):
    """Only the first commit has a chat template, and each has a stop token of its own."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("quartet.pretrained._commits", {})
    publish(tmp_path, FIRST, tiny(chat=True), eos_token_id=[END_OF_TURN, 7])
    publish(tmp_path, SECOND, tiny(), eos_token_id=9)


def test_a_revision_keeps_its_own_stop_tokens(hub, configure):
    encoder = Encoder.of(configure(f"model.name={MODEL_ID}@{FIRST}"))
    assert encoder.stop_texts.keys() == {EOS, END_OF_TURN, 7}
    assert Encoder.of(configure(f"model.name={MODEL_ID}")).stop_texts.keys() == {EOS, 9}


def test_the_tokenizer_is_of_the_commit_that_the_services_load(hub, configure):
    pin_hub_models({MODEL_ID: FIRST})
    encoder = Encoder.of(configure(f"model.name={MODEL_ID}"))
    assert pinned(MODEL_ID) == f"{MODEL_ID}@{FIRST}"
    assert encoder.tokenizer.chat_template == TEMPLATE
    assert 7 in encoder.stop_texts


def test_a_broken_generation_config_is_an_error(tmp_path, tiny, configure):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": [1, 2')
    with pytest.raises(InputError, match="cannot read the stop tokens"):
        Encoder.of(configure(f"model.name={model}"))


DATE_PARTS = ["%d", "%-d", "%B", "%b", "%Y", "%H", "%j", "%%", "d", " ", "-", "\n", "年", "'"]


@given(st.datetimes(datetime(2000, 1, 1)), st.lists(st.sampled_from(DATE_PARTS)).map("".join))
def test_a_computed_date_format_gives_what_python_gives(date, format):
    template = dated("\n{{ strftime_now(own) }}", date)
    text = make_tokenizer().apply_chat_template(
        [{"role": "user", "content": ""}], chat_template=template, tokenize=False, own=format
    )
    assert text == "\n" + date.strftime(format)


def test_a_template_writes_the_runs_date(tmp_path, tiny, configure):
    start = """{{ strftime_now("%d %b") if strftime_now is defined }} {{ strftime_now( '%Y' ) }}"""
    (template := tmp_path / "dated.jinja").write_text(start + TEMPLATE)
    config = configure(f"model.name={tiny()}", f"data.chat_template={template}")
    prompt = Encoder.of(config.dated(datetime(2024, 7, 26))).prompt("hello", 1, "null")
    assert prompt.rendered == "26 Jul 2024<s>user: hello<end>assistant: "
