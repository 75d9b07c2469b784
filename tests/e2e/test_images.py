"""Vision-language models: from a row's images to the sampler, the reference and the trainer."""

import asyncio
import base64
import functools
import io
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from quartet import train
from quartet.batch import Batch, image_columns
from quartet.errors import InputError
from quartet.images import open_images
from quartet.models.policy import Policy
from quartet.v1 import rollout_pb2, types_pb2
from quartet_coordinator.config.load import make_config
from quartet_coordinator.runtime.preflight import read_dataset
from tests.support import oracle, vision
from tests.support.runs import Run, function, quartet, read_lines, write_lines
from tests.support.services import TOKEN, refused, token_ids
from tests.support.vision import picture

SEES = {"sees": True}
# The first two differ only in their pixels.
FILES = [[picture(0)], [picture(1)], [picture(2, (16, 40)), picture(3)], []]
QUESTIONS = ["what?", "what?", "<image> or <image>?", "and now?"]


def uri(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


@pytest.fixture(scope="session")
def seer(tmp_path_factory):
    return functools.cache(lambda kind: vision.save_seer(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture
def read(seer, tmp_path):
    def read(rows, kind="qwen2_5_vl", algorithm="grpo", **data):
        if isinstance(rows, list):
            write_lines(tmp_path / "rows.jsonl", rows)
        file = str(tmp_path / "rows.jsonl") if isinstance(rows, list) else str(rows)
        raw = {
            "algorithm": algorithm,
            "model": {"name": seer(kind)},
            "data": {"train": file, "images_key": "images", **data},
            "rewards": [{"model": seer(kind)}] if algorithm == "grpo" else [],
        }
        return read_dataset(make_config(raw, tmp_path, "test"))

    return read


@pytest.fixture
def prompts(read):
    pairs = zip(QUESTIONS, FILES, strict=True)
    rows = [{"prompt": text, "images": list(map(uri, files))} for text, files in pairs]
    return lambda kind: list(read(rows, kind).train)


def batch_of(prompts, responses):
    """`responses` are pairs of a prompt's number and tokens."""
    batch = Batch.of([(prompts[at].token_ids, response) for at, response in responses])
    advantages = np.random.default_rng(0).normal(size=batch.targets).astype(np.float32)
    shown = image_columns([prompts[at].images for at, _ in responses])
    return replace(batch, advantages=advantages, weights=np.ones(len(responses), "f"), **shown)


def expected(model, prompts, responses):
    return torch.cat(
        [
            vision.logprobs(model, prompts[at].token_ids, FILES[at], response)
            for at, response in responses
        ]
    )


async def sample(rollout, prompts):
    groups = [
        {
            "prompt_ids": prompt.token_ids.tobytes(),
            "marked_ids": np.array(prompt.marked_ids, "<i4").tobytes(),
            "images": prompt.images,
            "seeds": [1, 2, 3],
            "max_new_tokens": 10,
        }
        for prompt in prompts
    ]
    request = rollout_pb2.GenerateRequest(groups=groups, temperature=1, stop_token_ids=range(20))
    found = [
        c async for response in rollout.call("Generate", request) for c in response.completions
    ]
    found.sort(key=lambda completion: (completion.group, completion.index))
    logprobs = np.concatenate([np.frombuffer(completion.logprobs, "<f4") for completion in found])
    return [(completion.group, token_ids(completion)) for completion in found], logprobs


@pytest.mark.parametrize("kind", vision.SETTINGS)
async def test_sampler_and_trainer_see_what_transformers_sees_after_each_update(
    services, seer, prompts, tmp_path, engine_and_gpus, kind
):
    (engine, gpus), prompts = engine_and_gpus, prompts(kind)
    if engine == "vllm" and not gpus and kind.startswith("qwen3"):
        pytest.skip("on a CPU, vLLM needs Triton or bfloat16 for these")
    if engine == "vllm" and kind == "qwen3_5":
        pytest.skip("vLLM has no float32 kernels for its linear attention")
    async with services.trainer(gpus=gpus) as trainer, services.rollout(gpus=gpus) as rollout:
        if (engine, gpus, kind) == ("vllm", "", "gemma3"):
            with refused("INVALID_ARGUMENT", "see each other"):
                await rollout.load(seer(kind), engine, spec=SEES)
            return
        await asyncio.gather(
            trainer.load(seer(kind), spec=SEES), rollout.load(seer(kind), engine, spec=SEES)
        )
        await trainer.connect([rollout], "shared")
        for version in (1, 2):
            responses, logprobs = await sample(rollout, prompts)
            plain = vision.load(await trainer.export(tmp_path / "model")).requires_grad_(False)
            batch = batch_of(prompts, responses)
            np.testing.assert_allclose(logprobs, expected(plain, prompts, responses), atol=1e-3)
            np.testing.assert_allclose(logprobs, await trainer.forward(batch), atol=1e-3)
            swapped = await trainer.forward(batch_of([prompts[1], *prompts[1:]], responses))
            assert np.abs(swapped - logprobs).max() > 0.05
            await trainer.step(batch, learning_rate=1e-2)
            await trainer.sleep(keep_weights=True)
            await trainer.publish([rollout], version)


@pytest.mark.parametrize("kind", vision.SETTINGS)
def test_a_group_shares_its_images_where_the_architecture_allows(seer, device, kind):
    """On a GPU it is in bfloat16."""
    spec = types_pb2.ModelSpec(name=seer(kind), sees=True)
    assert Policy.load(spec, device).decoder.packs == (kind in vision.PACKED)


@pytest.mark.parametrize(
    ("kind", "ranks", "stage", "frozen"),
    [
        ("llava", 1, 0, False),
        ("qwen3_vl", 2, 3, False),
        ("qwen3_vl", 2, 2, True),
        ("gemma3", 2, 3, False),
    ],
)
async def test_gradients_reach_the_tower_unless_it_is_frozen(
    services, seer, prompts, tmp_path, kind, ranks, stage, frozen
):
    """So small a budget leaves a rank with no image, or with nothing."""
    prompts, plain, random = prompts(kind), vision.load(seer(kind)), np.random.default_rng(0)
    responses = [(at, random.integers(3, 200, 5, np.int32)) for at in (0, 0, 1, 2, 3)]
    batch = batch_of(prompts, responses)
    (-expected(plain, prompts, responses) @ torch.tensor(batch.advantages)).backward()
    wanted = {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in plain.named_parameters()
        if not frozen or "language_model" in name or "lm_head" in name
    }
    settings = {"zero_stage": stage, "freeze_vision": frozen, "activation_checkpointing": True}
    async with services.trainer(ranks) as trainer:
        await trainer.load(seer(kind), spec=SEES, micro_batch_tokens=20, **settings)
        oracle.assert_same_tensors(await trainer.gradients(batch, tmp_path), wanted)
        await trainer.restore(tmp_path)
        with refused("INVALID_ARGUMENT", "image tokens"):
            await trainer.step(replace(batch, **image_columns([b""] * 5)))


def colours(count):
    shades = {"a": (220, 0, 0), "z": (0, 0, 220)}
    return [
        {"prompt": "?", "images": [uri(picture(seed, color=shade))], "label": letter}
        for seed in range(count)
        for letter, shade in shades.items()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_it_learns_what_only_the_image_tells(tmp_path, seer, addresses, frozen):
    run = Run(tmp_path, seer("qwen2_5_vl"), addresses, colours(12)).train(
        "data.images_key=images",
        "data.held_out=8",
        f"model.freeze_vision={str(frozen).lower()}",
        f"rewards=[{function('names_colour')}]",
        "rollout={prompts_per_step=4, samples_per_prompt=32, max_new_tokens=1}",
        "train={steps=30, learning_rate=1e-3, kl_coef=0.001}",
        "eval.temperature=0",
        "eval.suites=[{suite='reward', name='seen', data='prompts.jsonl', max_new_tokens=1}]",
    )
    assert run.metrics[-1]["eval/seen/reward"] > 0.85
    # A model that did not look could at best be right half of the time.
    assert run.metrics[-1]["eval/reward"] > 0.85
    assert run.gap < 1e-3 and run.metrics[0]["kl"] < 1e-6 < run.metrics[-1]["kl"]
    before, after = (vision.load(folder) for folder in (seer("qwen2_5_vl"), run.dir / "model"))
    pairs = zip(before.model.visual.parameters(), after.model.visual.parameters(), strict=True)
    assert all(torch.equal(*pair) for pair in pairs) == frozen


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm=ppo", "model.lora_rank=4", "train.mini_batches=2"],
        ["algorithm=kto", "rewards=[]", "train.batch_size=4"],
    ],
)
def test_a_critic_an_adapter_and_a_data_set_take_images_too(tmp_path, seer, addresses, settings):
    rows = [row | {"chosen": row["label"], "rejected": "no"} for row in colours(2)]
    run = Run(tmp_path, seer("qwen3_5"), addresses, rows)
    run.train("data.images_key=images", "train.steps=3", *settings)
    assert run.metrics[-1]["grad_norm"] > 0
    assert run.gap < 1e-3 if "algorithm=ppo" in settings else run.metrics[-1]["chosen"] != 0


def test_images_may_be_paths_uris_or_a_data_sets_own(read, tmp_path):
    (tmp_path / "one.png").write_bytes(file := picture(0))
    parts = [{"type": "image"}, {"type": "text", "text": "what?"}]
    found = read(
        [
            {"prompt": "what?", "images": "one.png"},
            {"prompt": "<image>what?", "images": [uri(file)]},
            {"prompt": [{"role": "user", "content": parts}], "images": [f"{tmp_path}/one.png"]},
        ]
    )
    table = datasets.Dataset.from_dict({"prompt": ["what?"], "images": [[file]]})
    table = table.cast_column("images", datasets.List(datasets.Image()))
    table.save_to_disk(tmp_path / "saved")
    table.to_parquet(tmp_path / "rows.parquet")
    others = [read(tmp_path / name).train[0] for name in ("saved", "rows.parquet")]
    assert len({(p.images, p.token_ids.tobytes()) for p in [*found.train, *others]}) == 1
    # 24 x 16 pixels, in squares of 8.
    shown = f"user: <|vision_start|>{'<|image_pad|>' * 6}<|vision_end|>what?</s>assistant: "
    assert found.encoder.decode(found.train[0].token_ids) == shown
    small = read([{"prompt": "what?", "images": "one.png"}], max_image_pixels=96)
    assert open_images(small.train[0].images)[0].size == (12, 8)
    assert small.fingerprint() != read([{"prompt": "what?", "images": "one.png"}]).fingerprint()


def test_a_photo_is_upright_and_a_drawing_is_on_white(read):
    exif, photo, drawing = Image.Exif(), io.BytesIO(), io.BytesIO()
    exif[0x0112] = 6
    Image.new("RGB", (24, 16)).save(photo, "JPEG", exif=exif)
    Image.new("RGBA", (16, 16)).save(drawing, "PNG")
    row = {"prompt": "?", "images": [uri(photo.getvalue()), uri(drawing.getvalue())]}
    photo, drawing = open_images(read([row]).train[0].images)
    assert photo.size == (16, 24) and drawing.getpixel((0, 0)) == (255, 255, 255)
    Image.fromarray(np.full((16, 16), 0x8000, np.uint16)).save(scan := io.BytesIO(), "PNG")
    (grey,) = open_images(read([{"prompt": "?", "images": uri(scan.getvalue())}]).train[0].images)
    assert grey.getpixel((0, 0)) == (128, 128, 128)


def test_a_model_with_no_text_only_form_trains_on_text(tmp_path, seer, addresses):
    assert Run(tmp_path, seer("llava"), addresses).train("train.steps=2").gap < 1e-3


@pytest.mark.parametrize(
    ("row", "data", "message"),
    [
        ({"images": "gone.png"}, {}, "line 1: cannot read the image gone.png"),
        ({"images": "https://example.com/a.png"}, {}, "must be a path"),
        ({"images": "rows.jsonl"}, {}, "line 1: an image is not one of PNG"),
        ({"images": uri(picture(0)[:200])}, {}, "line 1: an image cannot be read"),
        ({"images": [uri(picture(0))] * 65}, {}, "may have 64 images"),
        ({"images": uri(picture(0)), "prompt": "<image><image>"}, {}, "2 places for images"),
        ({"images": uri(picture(0))}, {"images_key": None}, 'set data.images_key = "images"'),
        ({"image": "a.png"}, {}, 'set data.images_key = "image"'),
        ({}, {}, "no row has the field"),
    ],
)
def test_a_bad_image_is_refused_with_its_line(read, row, data, message):
    with pytest.raises(InputError, match=message):
        read([{"prompt": "?", **row}], **data)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["TRL", "verl"])
def test_a_peers_image_column_needs_no_setting(tmp_path, seer, addresses, monkeypatch, layout):
    monkeypatch.setenv("QUARTET_TOKEN", TOKEN)
    rows = colours(2)
    named = Run(tmp_path, seer("qwen2_5_vl"), addresses, rows).train("data.images_key=images")
    files = [base64.b64decode(row.pop("images")[0].partition(",")[2]) for row in rows]
    if layout == "TRL":
        pictures = [Image.open(io.BytesIO(file)) for file in files]
        data = datasets.Dataset.from_list(
            [r | {"image": p} for r, p in zip(rows, pictures, strict=True)]
        )
    else:
        lists = [r | {"images": [{"bytes": f}]} for r, f in zip(rows, files, strict=True)]
        datasets.Dataset.from_list(lists).to_parquet(data := tmp_path / "rows.parquet")
    train(named.config, tmp_path / "found", {"data.train": data, "train.steps": 2})
    assert train(named.config, tmp_path / "found", {"data.train": data}).samples == named.samples


@pytest.mark.slow
def test_a_real_model_names_what_it_sees_and_is_trained(tmp_path):
    rows = [row | {"prompt": "What colour is this? Answer in one word."} for row in colours(1)]
    name, folder = "HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path / "start"
    vision.load(name).save_pretrained(folder)
    # One tile in place of 17.
    AutoProcessor.from_pretrained(name, do_image_splitting=False).save_pretrained(folder)
    run = Run(tmp_path, str(folder), rows=rows).train(
        "data.images_key=images",
        "model.freeze_vision=true",
        "rollout={prompts_per_step=1, samples_per_prompt=4, max_new_tokens=4}",
        "train={steps=1, kl_coef=0, entropy_coef=0.01}",
    )
    assert run.gap < 1e-3
    out = Path(tmp_path, "out.jsonl")
    arguments = [run.dir / "model", tmp_path / "prompts.jsonl", "--out", out]
    quartet("generate", *arguments, "data.images_key=images", "--temperature=0")
    red, blue = (row["response"].lower() for row in read_lines(out))
    assert "red" in red and "blue" in blue
