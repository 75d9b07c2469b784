"""What decides whether a model runs packed."""

import pytest
import torch

from quartet.models import attention_blocks
from quartet.models.decoder import Decoder, agree
from quartet.models.gated_delta import DeltaInputs
from quartet.models.promotion import Float32Activations
from quartet.models.recurrence import SegmentRecurrence
from tests.support.models import ARCHITECTURES, PADDED, make_model

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_halved_model_is_tried_as_its_float32_copy_would_run(device, architecture):
    model = make_model(architecture).eval().to(device, torch.bfloat16)
    ids = torch.arange(3, 15, device=device)[None]
    with torch.no_grad(), Float32Activations():
        actual = model.base_model(ids).last_hidden_state
    assert Decoder(model).packs == (architecture not in PADDED)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}

    copy = make_model(architecture).eval().to(device, torch.bfloat16).float()
    torch.testing.assert_close(actual, copy.base_model(ids).last_hidden_state, atol=1e-4, rtol=0)


def test_a_model_that_magnifies_rounding_is_packed(device):
    model = make_model("llama", num_hidden_layers=16, initializer_range=0.5, head_dim=128).eval()
    model.to(device, torch.bfloat16).set_attn_implementation("eager")
    decoder = Decoder(model)
    assert decoder.packs
    # In bfloat16 itself, the two ways of running it look different.
    packed, decoder.padding_reason = decoder.probe(), "to compare"
    model.set_attn_implementation("eager")
    assert not agree(packed, decoder.probe())


@pytest.mark.parametrize("dtype", HALVES)
def test_a_leak_between_sequences_is_found_though_it_is_as_small_as_rounding(device, dtype):
    model = make_model("llama").eval().to(device, dtype)
    model.model.norm.register_forward_hook(lambda _, __, out: out + 0.02 * out.roll(1, dims=1))
    assert Decoder(model).padding_reason == "packed sequences give other results"


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"),
        RuntimeError("cuDNN Frontend error: No execution plans support the graph"),
        RuntimeError("Expected all tensors to be on the same device"),
        torch.OutOfMemoryError("CUDA out of memory"),
    ],
    ids=lambda error: str(error)[:24],
)
@pytest.mark.parametrize("passes", [0, 1], ids=["packing", "trimming"])
def test_a_device_error_is_raised(monkeypatch, error, passes):
    probes = []
    probe = Decoder.probe

    def fail(*_):
        raise error

    def probe_and_break(self):
        if len(probes) > passes:
            monkeypatch.setattr(attention_blocks, "masked_attention", fail)
        probes.append(self)
        return probe(self)

    monkeypatch.setattr(Decoder, "probe", probe_and_break)
    with pytest.raises(type(error), match=str(error)[:12]):
        Decoder(make_model("llama").eval())


@pytest.mark.gpu
def test_any_error_of_the_fused_kernel_is_raised(monkeypatch):
    def fail(*_):
        raise TypeError("an unexpected keyword argument")

    monkeypatch.setattr(attention_blocks.FlashBlock, "attend", fail)
    with pytest.raises(TypeError, match="unexpected keyword"):
        Decoder(make_model("llama").eval().to("cuda", torch.bfloat16))


@pytest.mark.parametrize("part", ["convolve", "scan"])
def test_a_state_that_runs_on_into_the_next_sequence_is_found(monkeypatch, part):
    whole_row = {
        "convolve": lambda _, x, convolution: convolution.apply(x),
        "scan": lambda _, __, x, rule: rule(DeltaInputs(*(t[None] for t in x)), None, 16)[0][0],
    }
    monkeypatch.setattr(SegmentRecurrence, part, whole_row[part])
    decoder = Decoder(make_model("qwen3_5_text"))
    assert decoder.padding_reason == "packed sequences give other results"


def test_a_padded_model_says_why():
    assert Decoder(make_model("lfm2").eval()).padding_reason == "it has conv layers"
