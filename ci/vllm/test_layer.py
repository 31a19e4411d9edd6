"""The options of one layer, for models that vLLM's CPU runner cannot run without its C++."""

from types import SimpleNamespace
from typing import Any

import pytest
import torch
from torch import Tensor

import accel

_HEADS, _KV_HEADS, _DIM, _PAGE = 4, 2, 32, 16
_LENGTHS, _PADDING = (21, 1, 9), 3
_SLOPES = [0.5, 0.25, 0.125, 0.0625]


@pytest.fixture
def backend() -> Any:
    from accel.compat.vllm._backend import AccelBackend

    return AccelBackend


def run_layer(
    backend: Any, cache: Tensor, qkv: list[Tensor], layer: Any, is_causal: bool, **arguments: Any
) -> Tensor:
    """One step of whole prompts. Sequence b has pages 2b and 2b + 1. The last is padding."""
    from accel.compat.vllm._metadata import AccelMetadata

    impl = backend.get_impl_cls()(_HEADS, _DIM, 0.3, _KV_HEADS, **arguments)
    lens = torch.tensor([*_LENGTHS, 0])
    starts, table = torch.cat([lens[-1:], lens.cumsum(0)]), torch.arange(8).view(4, 2)
    slots = [torch.arange(n) + 2 * b * _PAGE for b, n in enumerate(_LENGTHS)]
    impl.do_kv_cache_update(layer, *qkv[1:], cache, torch.cat([*slots, torch.tensor([-1])]))
    step = AccelMetadata(sum(_LENGTHS) + 1, starts, max(_LENGTHS), lens, table, is_causal, None)
    out: Tensor = impl.forward(layer, *qkv, cache, step, torch.empty_like(qkv[0]))
    return out[: sum(_LENGTHS)]


def expected(qkv: list[Tensor], **options: Any) -> Tensor:
    each = zip(*(x[None, : sum(_LENGTHS)].split(list(_LENGTHS), 1) for x in qkv), strict=True)
    outs = [accel.attention(*x, scale=0.3, backend="reference", **options) for x in each]
    return torch.cat(outs, 1)[0]


@pytest.fixture
def qkv() -> list[Tensor]:
    torch.manual_seed(0)
    return [torch.randn(sum(_LENGTHS) + _PADDING, n, _DIM) for n in (_HEADS, _KV_HEADS, _KV_HEADS)]


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"logits_soft_cap": 0}, {"causal": True}),
        ({"logits_soft_cap": 1.5}, {"causal": True, "softcap": 1.5}),
        ({"alibi_slopes": _SLOPES}, {"causal": True, "alibi_slopes": torch.tensor(_SLOPES)}),
        ({"sliding_window": 4}, {"causal": False, "window": (3, 3)}),
        ({"attn_type": "encoder_only"}, {"causal": False}),
        ({"attn_type": "encoder_only", "sliding_window": 4}, {"causal": False, "window": (3, 3)}),
    ],
)
def test_options(backend: Any, qkv: list[Tensor], arguments: Any, options: Any) -> None:
    cache = torch.empty(0)
    if "attn_type" not in arguments:
        cache = torch.full((8, _KV_HEADS, _PAGE, 2 * _DIM), torch.nan)
    layer = SimpleNamespace(head_size_v=_DIM)
    found = run_layer(backend, cache, qkv, layer, options["causal"], **arguments)
    torch.testing.assert_close(found, expected(qkv, **options))


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_fp8_scales(backend: Any, qkv: list[Tensor], name: str, dtype: torch.dtype) -> None:
    scales = torch.tensor(0.03), torch.tensor([0.02, 0.07])
    layer = SimpleNamespace(head_size_v=_DIM, _k_scale=scales[0], _v_scale=scales[1])
    cache = torch.zeros(8, _KV_HEADS, _PAGE, 2 * _DIM, dtype=torch.uint8)
    found = run_layer(backend, cache, qkv, layer, True, kv_cache_dtype=name)
    pairs = zip(qkv[1:], (scale[..., None] for scale in scales), strict=True)
    rounded = [(x / scale).to(dtype).float() * scale for x, scale in pairs]
    torch.testing.assert_close(found, expected([qkv[0], *rounded], causal=True))


def test_an_unknown_option_is_refused(backend: Any) -> None:
    with pytest.raises(NotImplementedError, match="dual_chunk_attention_config"):
        backend.get_impl_cls()(_HEADS, _DIM, 0.3, dual_chunk_attention_config={})


@pytest.mark.parametrize(
    ("changes", "reasons"),
    [
        ({"use_batch_invariant": True}, []),
        ({"use_batch_invariant": True, "has_sliding_window": True}, ["batch invariance"]),
        ({"use_mla": True}, ["MLA"]),
        ({"head_size": 576}, ["head_size"]),
        ({"attn_type": "encoder_decoder"}, ["attention type encoder_decoder"]),
    ],
)
def test_limits_are_declared(backend: Any, changes: Any, reasons: list[str]) -> None:
    from vllm.v1.attention.selector import AttentionSelectorConfig

    configuration = AttentionSelectorConfig(64, torch.bfloat16, "auto", 16)._asdict() | changes
    found = backend.validate_configuration(device_capability=None, **configuration)
    assert [reason.partition(" not supported")[0] for reason in found] == reasons
