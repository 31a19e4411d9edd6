"""transformers' own flash-attn integration, against its eager attention."""

import copy
from typing import Any

import pytest
import torch
import transformers
from torch import Tensor

from .support import DEVICE, assert_near, gradient, needs_cuda, plain, served, sharpened

_LAYERS, _LENGTHS = 2, (13, 5, 9)
_MODELS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 20},
}
on_a_gpu = needs_cuda("transformers refuses flash-attn without a GPU")


def build(kind: str, attention: str) -> Any:
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=96, hidden_size=64, intermediate_size=80, num_hidden_layers=_LAYERS,
        num_attention_heads=4, num_key_value_heads=2, head_dim=32, initializer_range=0.05,
        pad_token_id=0, **_MODELS[kind],
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, dtype=torch.float16
    )
    return sharpened(model, "q_proj")


@pytest.fixture(params=[*((x, 2) for x in _MODELS), ("llama", 3)], ids="{0[0]}-fa{0[1]}".format)
def twins(request: pytest.FixtureRequest) -> tuple[Any, Any]:
    """A model on flash-attn in fp16, and the same weights on eager attention in fp32."""
    kind, version = request.param
    model = build(kind, f"flash_attention_{version}")
    reference = copy.deepcopy(model).float()
    reference.set_attn_implementation("eager")
    return model, reference


def sequences() -> list[Tensor]:
    return [torch.randint(1, 96, (length,), device=DEVICE) for length in _LENGTHS]


def assert_trains_alike(logits: Tensor, model: Any, reference: Any, each: list[Tensor]) -> None:
    """`logits` are those of `each`, end to end. The reference sees one sequence at a time."""
    with plain():
        expected = torch.cat([reference(ids[None]).logits[0] for ids in each])
    assert_near(logits, expected)
    upstream = torch.randn_like(expected)
    pairs = (logits, model), (expected, reference)
    assert_near(*(gradient((out * upstream).sum(), of) for out, of in pairs))


@pytest.mark.parametrize("version", [2, 3])
def test_the_package_check_passes(version: int) -> None:
    checks = transformers.modeling_flash_attention_utils.FLASH_ATTENTION_COMPATIBILITY_MATRIX
    assert checks[version]["pkg_availability_check"]()
    assert transformers.utils.is_flash_attn_greater_or_equal("2.8.0")


@on_a_gpu
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded(twins: tuple[Any, Any], side: str) -> None:
    (model, reference), each = twins, sequences()
    ids = torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side=side)
    mask = (ids != 0).long()
    with served(_LAYERS):
        logits = model(ids, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert_trains_alike(logits[ids != 0], model, reference, each)


@on_a_gpu
@pytest.mark.parametrize("has_offsets", [False, True])
def test_packed(twins: tuple[Any, Any], has_offsets: bool) -> None:
    (model, reference), each = twins, sequences()
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=has_offsets)
    batch = transformers.BatchEncoding(collate([{"input_ids": ids.tolist()} for ids in each]))
    with served(_LAYERS):
        logits = model(**batch.to(DEVICE)).logits[0]
    assert_trains_alike(logits, model, reference, each)


@on_a_gpu
def test_generation(twins: tuple[Any, Any]) -> None:
    (model, reference), each, steps = twins, sequences(), 4
    ids = torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side="left")
    with served(_LAYERS * steps):
        result = model.generate(
            ids, attention_mask=(ids != 0).long(), max_new_tokens=steps, eos_token_id=None,
            do_sample=False, output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
    for prompt, row, logits in zip(
        each, result.sequences, torch.stack(result.logits, 1), strict=True
    ):
        with plain():
            expected = reference(torch.cat([prompt, row[-steps:-1]])[None]).logits[0, -steps:]
        assert_near(logits.half(), expected)
