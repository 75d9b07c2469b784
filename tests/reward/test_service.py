import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification as Classifier

from quartet.batch import Batch
from quartet.functions import FunctionFile
from quartet.rpc.streams import batch_requests
from quartet.v1 import reward_pb2 as pb
from quartet.v1 import reward_pb2_grpc as stubs
from tests.support import oracle
from tests.support.models import CONTEXT, END_OF_TURN, EOS, make_tokenizer
from tests.support.runs import REWARD_ARGUMENTS, REWARDS
from tests.support.services import refused

RESPONSES = [" went home", "", " was the best of all possible things</s>"]


@pytest.fixture
async def peer(services, device):
    async with services.peer(
        "reward", *REWARD_ARGUMENTS, gpus="0" if device.type == "cuda" else ""
    ) as peer:
        yield peer


async def score(peer, scorer, samples):
    registry = stubs.ScorerRegistryServiceStub(peer.channel)
    loaded = await registry.LoadScorer(pb.LoadScorerRequest(**scorer), metadata=peer.metadata)
    samples = [{"id": str(i), "prompt": "the cat", **sample} for i, sample in enumerate(samples)]
    request = pb.ScoreRequest(scorer_id=loaded.scorer_id, samples=samples)
    response = await stubs.ScoringServiceStub(peer.channel).Score(request, metadata=peer.metadata)
    return sorted(response.results, key=lambda result: int(result.id))


def model_scorer(folder, label=""):
    return {"model": {"model": {"name": folder, "precision": "PRECISION_FLOAT32"}, "label": label}}


def function_scorer(name):
    return {"function": {"name": name, "sha256": FunctionFile.read(f"{REWARDS}:{name}").sha256}}


@torch.no_grad()
def last_token_logits(folder, ids):
    model = Classifier.from_pretrained(folder)
    return model.score(model.base_model(torch.tensor([ids])).last_hidden_state[0, -1])


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
async def test_a_score_is_read_at_the_last_token_in_any_batch(peer, tiny, architecture):
    folder = tiny(architecture, kind=Classifier, num_labels=1, pad_token_id=EOS)
    samples = [{"prompt": "the cat", "response": response} for response in RESPONSES]
    samples.append({"prompt": "the cat</s>", "response": "!"})
    texts = [sample["prompt"] + sample["response"] for sample in samples]
    expected = [last_token_logits(folder, make_tokenizer().encode(text)).item() for text in texts]
    together = await score(peer, model_scorer(folder), samples)
    alone = [(await score(peer, model_scorer(folder), [sample]))[0] for sample in samples]
    for results in (together, alone):
        assert [result.reward for result in results] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("chat", [False, True])
async def test_a_control_token_within_a_response_is_scored_as_text(peer, tiny, chat):
    folder, tokenizer = tiny(kind=Classifier, num_labels=1, chat=chat), make_tokenizer()
    (result,) = await score(peer, model_scorer(folder), [{"response": "</s><end>!"}])
    text = "user: the cat<end>assistant: " if chat else "the cat"
    spelled = tokenizer.convert_tokens_to_ids(list("</s><end>!"))
    ids = tokenizer.encode(text) + spelled + ([END_OF_TURN] if chat else [])
    assert result.reward == pytest.approx(last_token_logits(folder, ids).item(), abs=1e-4)


async def test_a_classifier_gives_the_probability_of_its_label(peer, tiny):
    folder = tiny(kind=Classifier, num_labels=3)
    (result,) = await score(peer, model_scorer(folder, "LABEL_2"), [{"response": " sat"}])
    expected = last_token_logits(folder, make_tokenizer().encode("the cat sat")).softmax(0)[2]
    assert result.reward == pytest.approx(expected.item(), abs=1e-5)
    for label in ("", "positive"):
        with refused("INVALID_ARGUMENT", "one of LABEL_0, LABEL_1, LABEL_2"):
            await score(peer, model_scorer(folder, label), [])


async def test_a_chat_reward_model_gets_the_conversation_in_its_own_template(peer, tiny):
    folder = tiny(kind=Classifier, num_labels=1, chat=True)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hel"}]
    (result,) = await score(peer, model_scorer(folder), [{"messages": turns, "response": "lo"}])
    ids = make_tokenizer().encode("<s>user: Hi<end>assistant: Hello<end>", add_special_tokens=False)
    assert result.reward == pytest.approx(last_token_logits(folder, ids).item(), abs=1e-4)


async def test_an_overlong_text_keeps_its_response_and_is_counted(peer, tiny):
    folder = tiny(kind=Classifier, num_labels=1)
    long, short = await score(
        peer, model_scorer(folder), [{"prompt": "x" * 300, "response": "!"}, {}]
    )
    ids = make_tokenizer().encode("x" * (CONTEXT - 2) + "!")
    assert long.reward == pytest.approx(last_token_logits(folder, ids).item(), abs=1e-4)
    assert (long.details["truncated"], short.details["truncated"]) == (1, 0)


async def test_a_model_without_a_trained_head_is_refused(peer, tiny):
    with refused("INVALID_ARGUMENT", "no weights for score.weight"):
        await score(peer, model_scorer(tiny()), [])


async def test_the_exact_rule(peer):
    cases = [
        (" 7\n", 7, 1),
        ("7", "007", 0),
        ("007", "007", 1),
        ("b", ["a", "b"], 1),
        ("A", "a", 0),
    ]
    samples = [
        {"response": response, "label_json": json.dumps(label)} for response, label, _ in cases
    ]
    *results, unlabelled = await score(peer, {"rule": "exact"}, [*samples, {"label_json": "null"}])
    assert [result.reward for result in results] == [expected for *_, expected in cases]
    assert "label must be" in unlabelled.error


@pytest.mark.parametrize(
    ("name", "message"),
    [("raises", "KeyError: 'no such answer' (rewards.py, line"), ("not_a_number", "returned nan")],
)
async def test_a_failure_is_not_a_score(peer, name, message):
    (result,) = await score(peer, function_scorer(name), [{}])
    assert result.WhichOneof("outcome") == "error"
    assert message in result.error


async def test_a_service_with_another_version_of_an_import_refuses_the_function(services, tmp_path):
    (tmp_path / "reward.py").write_text("from marks import score")
    (marks := tmp_path / "marks.py").write_text("score = lambda *_: 1")
    reference = f"{tmp_path}/reward.py:score"
    async with services.peer("reward", "--function", reference) as peer:
        (result,) = await score(peer, {"function": FunctionFile.read(reference).message}, [{}])
        assert result.reward == 1
        marks.write_text("score = lambda *_: -1")
        with refused("INVALID_ARGUMENT", "imports marks.py, and the service was started with"):
            await score(peer, {"function": FunctionFile.read(reference).message}, [{}])
        # As from a coordinator whose host has only the function's own file.
        marks.unlink()
        (result,) = await score(peer, {"function": FunctionFile.read(reference).message}, [{}])
        assert result.reward == 1
    services.discard(peer.address)


async def test_only_registered_code_runs(peer):
    changed = {"function": {"name": "letters", "sha256": "0" * 64}}
    for scorer in (changed, function_scorer("Path")):
        with refused("INVALID_ARGUMENT", "--function"):
            await score(peer, scorer, [])
    with refused("NOT_FOUND", "restarted"):
        await stubs.ScoringServiceStub(peer.channel).Score(
            pb.ScoreRequest(scorer_id="gone"), metadata=peer.metadata
        )


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "bloom"])
async def test_reference_log_probabilities_are_the_models(peer, tiny, architecture):
    stub, pairs = stubs.ReferenceServiceStub(peer.channel), oracle.random_pairs()
    request = pb.LoadReferenceRequest(
        model={"name": tiny(architecture), "precision": "PRECISION_FLOAT32"}
    )
    loaded = await stub.LoadReference(request, metadata=peer.metadata)
    spec = {"reference_id": loaded.reference_id, "temperature": 0.7}
    requests = batch_requests(pb.LogProbsRequest, spec, [Batch.of(pairs[:2]), Batch.of(pairs[2:])])
    data = b"".join([part.data async for part in stub.LogProbs(requests, metadata=peer.metadata)])
    expected = oracle.logprobs(oracle.load(tiny(architecture)), pairs, 0.7).detach()
    np.testing.assert_allclose(np.frombuffer(data, "<f4"), expected, atol=1e-4)


async def test_the_math_rule_survives_an_answer_that_never_finishes(peer, tmp_path):
    pytest.importorskip("math_verify")
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    cases = [
        (r"So it is $\boxed{\frac{1}{2}}$.", 0.5, 1),
        ("The answer is 1,200.", "1200", 1),
        (r"\boxed{2x + 2}", "2(x+1)", 1),
        (r"\boxed{7}", ["8", "9"], 0),
        ("I do not know.", 3, 0),
        (r"\boxed{9^{9^{9^{9}}}}", 3, 0),
        (rf"\boxed{{{code}}}", 3, 0),
    ]
    samples = [
        {"response": response, "label_json": json.dumps(label)} for response, label, _ in cases
    ]
    endless, *results = await score(
        peer,
        {"rule": "math"},
        [{"response": r"\boxed{9^{9^{9^{9}}}}", "label_json": '"8^{8^{8^{8}}}"'}, *samples],
    )
    assert endless.error == "no answer within its timeout of 5 s"
    assert [
        result.WhichOneof("outcome") and (result.error or result.reward) for result in results
    ] == [c[-1] for c in cases]
    assert not (tmp_path / "ran").exists()
