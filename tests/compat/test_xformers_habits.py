"""What xformers' own tests do, beyond its documented interface."""

import dataclasses

import pytest
import torch

from accel.compat import xformers as fmha
from accel.compat.xformers import attn_bias
from accel.compat.xformers.attn_bias import BlockDiagonalCausalWithOffsetPaddedKeysMask as Decode
from accel.compat.xformers.triton_splitk import FwOp, InputsFp8
from tests.support.harness import assert_matches, ints, randn
from tests.support.xformers_cases import CLASSES, EVEN, UNEVEN, case, grouped_qkv, packed_cache

pytestmark = pytest.mark.filterwarnings("ignore::accel.FallbackWarning")

forward = fmha.memory_efficient_attention_forward


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def test_a_padded_bias_may_cover_only_the_first_rows_of_the_cache():
    (q, k, v), bias = grouped_qkv(1, 3, 24), Decode.from_seqlens([2, 1], 8, [5, 7])
    expected = forward(q, k[:, :16], v[:, :16], bias)
    assert_matches(forward(q, k, v, bias, op=FwOp), expected)
    assert_matches(compiled(forward)(q, k, v, bias), expected)

    v = v.clone().requires_grad_()
    (dv,) = torch.autograd.grad(fmha.memory_efficient_attention(q, k, v, bias).sum(), v)
    assert dv.flatten(2).any(2)[0].nonzero()[:, 0].tolist() == [*range(5), *range(8, 15)]
    with pytest.raises(ValueError, match=r"^key: expected 2 or more rows of 8"):
        forward(q, k[:, :8], v[:, :8], bias)


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_a_packed_cache_may_have_spare_rows(format):
    q, bias = grouped_qkv(1, 2, 0)[0], Decode.from_seqlens([1, 1], 8, [5, 7])
    rows, words, values = packed_cache(format, 24)
    inputs = InputsFp8(q, rows, rows, bias, k_fp8_scale_shift=words, v_fp8_scale_shift=words)
    expected = forward(q, values[:, :16], values[:, :16], bias)
    torch.testing.assert_close(FwOp.apply(inputs, False)[0], expected, atol=2e-3, rtol=0)


def test_the_lengths_set_the_diagonal_whatever_causal_diagonal_is():
    plain = Decode.from_seqlens([1, 2], 4, [2, 4])
    for bias in (
        Decode.from_seqlens([1, 2], 4, [2, 4], causal_diagonal=ints([1, 3])),
        Decode(plain.q_seqinfo, plain.k_seqinfo, ints([0, 0])),
    ):
        assert torch.equal(bias.materialize((3, 8)), plain.materialize((3, 8)))


@pytest.mark.parametrize("name", [name for name in CLASSES if name.startswith("Paged")])
def test_a_paged_bias_names_its_unpaged_class(name):
    assert getattr(attn_bias, name)._UNPAGED_TYPE is getattr(attn_bias, name.removeprefix("Paged"))


def test_a_context_has_the_fields_of_xformers():
    context = FwOp.apply(fmha.Inputs(*grouped_qkv(1, 1, 4)), True)[1]
    others = [(x.name, getattr(context, x.name)) for x in dataclasses.fields(context)[2:]]
    assert others == [("op_bw", None), ("rng_state", None), ("qkv_share_storage", False)]


@pytest.mark.parametrize(
    ("name", "lengths", "is_dynamic"),
    [
        ("LowerTriangularMaskWithTensorBias", EVEN, False),
        ("BlockDiagonalCausalLocalAttentionMask", UNEVEN, True),
        ("BlockDiagonalCausalWithOffsetGappyKeysMask", EVEN, False),
        ("PagedBlockDiagonalPaddedKeysMask", UNEVEN, False),
    ],
)
def test_the_backward_function_compiles(name, lengths, is_dynamic):
    def step(grad, q, k, v, bias):
        out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, bias)
        return fmha.memory_efficient_attention_backward(grad, out, lse, q, k, v, bias)

    bias, *sizes = case(name, lengths=lengths)
    leaves = [x.requires_grad_() for x in grouped_qkv(*sizes)]
    grad = randn(*leaves[0].shape)
    expected = torch.autograd.grad(fmha.memory_efficient_attention(*leaves, bias), leaves, grad)
    found = compiled(step, dynamic=is_dynamic)(grad, *leaves, bias)
    for a, b in zip(found, expected, strict=True):
        assert not a.requires_grad
        assert_matches(a, b)
