"""How the service's reward models compute: in what precision, and with what memory."""

import contextlib

import numpy as np
import pytest
import torch
import transformers
from torch.nn.modules.module import register_module_forward_hook

from quartet.batch import Batch
from quartet.models.device import select_kernels
from quartet.rpc.worker import Worker
from quartet.v1 import reward_pb2 as pb
from quartet.v1.types_pb2 import ModelSpec
from quartet_reward.classifier import model_scorer
from quartet_reward.reference import Reference
from tests.support import oracle
from tests.support.exact_model import save_exact_model
from tests.support.models import VOCAB, make_tokenizer

SEQUENCE = transformers.AutoModelForSequenceClassification
TOKEN = transformers.AutoModelForTokenClassification
PROMPT = "the cat"


@pytest.fixture(autouse=True)
def only_on_this_machines_device(device):
    if torch.cuda.is_available() and device.type == "cpu":
        pytest.skip("a scorer takes the GPU if there is one")
    select_kernels()


async def rewards(folder, responses):
    spec = pb.ModelScorer(model={"name": str(folder), "precision": "PRECISION_BFLOAT16"})
    samples = [pb.Sample(prompt=PROMPT, response=response) for response in responses]
    return [score.reward for score in await model_scorer(spec, Worker()).score(samples)]


async def test_a_score_is_not_rounded_to_bfloat16(tmp_path):
    _, outputs = save_exact_model(tmp_path, SEQUENCE, num_labels=1)
    responses = [" sat", " went home", "!"]
    last = [make_tokenizer().encode(PROMPT + response)[-1] for response in responses]
    assert await rewards(tmp_path, responses) == pytest.approx(
        outputs(last)[:, 0].tolist(), abs=1e-5
    )


async def test_a_steps_probability_is_not_rounded_to_bfloat16(tmp_path):
    _, outputs = save_exact_model(tmp_path, TOKEN, num_labels=2)
    bad, good = outputs(make_tokenizer().encode("\n")[-1])
    expected = (good - bad).sigmoid().item()
    assert await rewards(tmp_path, [" sat\ndown"]) == pytest.approx([expected], rel=1e-5)


@pytest.mark.parametrize(
    ("architecture", "head"),
    [
        ("bert", "classifier"),
        ("distilbert", "classifier"),
        ("roberta", "classifier.out_proj"),
        ("deberta-v2", "classifier"),
        ("modernbert", "classifier"),
    ],
)
async def test_an_encoders_last_layer_is_not_rounded_either(tmp_path, architecture, head):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=VOCAB, intermediate_size=32, num_labels=1, pad_token_id=1, **sizes
    )
    torch.manual_seed(0)
    model = SEQUENCE.from_config(config).bfloat16()
    model.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    inputs = []

    def record(module, arguments, _):
        if getattr(module, "out_features", 0) == 1:
            inputs.append(arguments[0].cpu())

    with register_module_forward_hook(record):
        (reward,) = await rewards(tmp_path, [" sat"])
    expected = model.get_submodule(head).double()(inputs[-1].double())
    assert reward == pytest.approx(expected.item(), rel=1e-5)


def test_a_references_logits_are_not_rounded_to_bfloat16(tmp_path):
    # With this many tokens, a CPU converts the output layer in two blocks.
    _, logits = save_exact_model(tmp_path, transformers.AutoModelForCausalLM, vocab_size=40_000)
    reference = Reference(ModelSpec(name=str(tmp_path), precision="PRECISION_BFLOAT16"))
    prompt, response = np.array([5, 6], np.int32), np.array([7, 39_999, 8], np.int32)
    expected = logits([6, 7, 39_999]).log_softmax(1)[range(3), response]
    actual = reference.logprobs(Batch.of([(prompt, response)]), temperature=1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@contextlib.contextmanager
def recorded_caches():
    """The cache that each pass through a base model leaves."""
    caches = []

    def record(_, __, output):
        if hasattr(output, "last_hidden_state"):
            caches.append(output.cache)

    with register_module_forward_hook(record):
        yield caches


@pytest.mark.parametrize(("kind", "labels"), [(SEQUENCE, 1), (TOKEN, 2)])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
async def test_a_reward_model_caches_no_keys_and_values(tiny, architecture, kind, labels):
    folder = tiny(architecture, kind=kind, num_labels=labels)
    with recorded_caches() as caches:
        await rewards(folder, [" sat"])
    assert caches == [None]


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_reference_caches_no_keys_and_values_packed_or_padded(tiny, architecture):
    reference = Reference(ModelSpec(name=tiny(architecture)))
    with recorded_caches() as caches:
        reference.logprobs(Batch.of(oracle.random_pairs()), temperature=1)
    assert set(caches) == {None}
