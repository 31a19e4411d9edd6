"""Makes the same calls to xformers 0.0.35 and to the front, and compares the results."""

import inspect

import pytest
import torch

from accel.compat import xformers as ours
from tests.support.harness import DEVICE, randn
from tests.support.xformers_cases import (
    CLASSES,
    DIM,
    EVEN,
    GROUPS,
    HEADS,
    UNEVEN,
    case,
    grouped_qkv,
    packed_cache,
    tensor_bias,
)

pytest.importorskip("xformers")
theirs = pytest.importorskip("xformers.ops.fmha", exc_type=ImportError)

SPLIT_K_BIASES = [name for name in CLASSES if "Keys" in name]
# With several queries, xformers' kernel departs from its `materialize`, which the front follows.
RIGHT_FOR_ONE_QUERY = (
    "BlockDiagonalCausalWithOffsetGappyKeysMask",
    "BlockDiagonalLocalAttentionPaddedKeysMask",
)


def test_the_classes_and_their_ancestry_are_the_same():
    def ancestry(module):
        kinds = {n: x for n, x in vars(module).items() if "Mask" in n and isinstance(x, type)}
        return {(a, b) for a in kinds for b in kinds if issubclass(kinds[a], kinds[b])}

    assert ancestry(ours.attn_bias) == ancestry(theirs.attn_bias)
    taken = {kind.__name__ for kind in theirs.triton_splitk.FwOp.SUPPORTED_ATTN_BIAS_TYPES}
    assert taken == {*SPLIT_K_BIASES, "NoneType", "Tensor"}


def test_signatures_are_the_same():
    def parameters(function):
        found = inspect.signature(getattr(function, "_init_fn", function)).parameters.values()
        return [(x.name, x.kind, x.default) for x in found]

    def methods(kind):
        return [n for n in dir(kind) if not n.startswith("_") and callable(getattr(kind, n))]

    functions = [name for name in ours.__all__ if name.startswith(("memory", "merge"))]
    splitk = [name for name in ours.triton_splitk.__all__ if name.startswith(("merge", "Inputs"))]
    owners = [
        (ours, theirs, functions),
        (ours.attn_bias, theirs.attn_bias, CLASSES),
        (ours.triton_splitk, theirs.triton_splitk, splitk),
        (ours.triton_splitk.FwOp, theirs.triton_splitk.FwOp, methods(ours.triton_splitk.FwOp)),
    ]
    for name in CLASSES:
        kind = getattr(theirs.attn_bias, name)
        owners.append((getattr(ours.attn_bias, name), kind, methods(kind)))
    for front, original, names in owners:
        for name in names:
            assert parameters(getattr(front, name)) == parameters(getattr(original, name)), name
    assert ours.triton_splitk.FwOp_Map.keys() == theirs.triton_splitk.FwOp_Map.keys()


@pytest.mark.parametrize("lengths", [UNEVEN, EVEN])
@pytest.mark.parametrize("name", CLASSES)
def test_each_bias_materialises_alike(name, lengths):
    (bias, batch, *sizes), real = (case(name, x.attn_bias, lengths) for x in (ours, theirs))
    shapes = [(batch, GROUPS, HEADS, *sizes)]
    if "BlockDiagonal" not in name and "Tensor" not in name:
        shapes.append((9, 4))
    for shape in shapes:
        for dtype in (torch.float32, torch.bfloat16):
            found, expected = (x.materialize(shape, dtype, DEVICE) for x in (bias, real.bias))
            torch.testing.assert_close(found, expected, atol=0, rtol=0)
    for side in ("q_seqinfo", "k_seqinfo") * ("BlockDiagonal" in name):
        info, expected = getattr(bias, side), getattr(real.bias, side)
        assert list(info.intervals()) == list(expected.intervals())
        for field, value in vars(expected).items():
            torch.testing.assert_close(getattr(info, field), value, check_device=False)


@pytest.fixture
def kernels(monkeypatch):
    import triton.language

    if not hasattr(triton.language, "make_block_ptr"):
        pytest.skip("xformers' kernel needs block pointers, which this Triton lacks")
    monkeypatch.setattr(theirs.common, "_built_with_cuda", True)  # Split-K needs no C++ library.


def assert_agree(found, expected, dtype=torch.float16):
    op = theirs.triton_splitk.FwOp
    for x, y in zip(found, expected, strict=True):
        tolerances = {"atol": op.ERROR_ATOL[dtype], "rtol": op.ERROR_RTOL[dtype]}
        torch.testing.assert_close(x, y, check_dtype=y.dtype != torch.float64, **tolerances)


def both(call):
    return call(ours), call(theirs)


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("name", [None, "tensor", *SPLIT_K_BIASES])
def test_split_k_agrees(name):
    is_dense = name in (None, "tensor")
    lengths = [1, 1, 1] if name in RIGHT_FOR_ONE_QUERY else EVEN
    sizes = (3, 2, 128) if is_dense else case(name, lengths=lengths)[1:]
    q, k, v = grouped_qkv(*sizes, torch.float16)

    def call(fmha):
        bias = tensor_bias(*sizes, torch.float16) if name == "tensor" else None
        bias = bias if is_dense else case(name, fmha.attn_bias, lengths).bias
        op = fmha.triton_splitk.FwOp_S1 if name == "tensor" else fmha.triton_splitk.FwOp_S2
        return fmha.memory_efficient_attention_forward_requires_grad(q, k, v, bias, op=op)

    assert_agree(*both(call))


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("format", "groups"), [("int4", 1), ("int4", 4), ("fp8", 1)])
def test_packed_caches_agree(format, groups):
    q = randn(1, 6, GROUPS, HEADS, DIM, dtype=torch.float16)
    (k, k_words, _), (v, v_words, _) = (packed_cache(format, 384, groups) for _ in "kv")

    def call(fmha):
        splitk = fmha.triton_splitk
        bias = case("BlockDiagonalCausalWithOffsetPaddedKeysMask", fmha.attn_bias, EVEN).bias
        inp = fmha.Inputs(q, k, v, bias)
        if format == "fp8":
            inp = splitk.InputsFp8(
                **vars(inp), k_fp8_scale_shift=k_words, v_fp8_scale_shift=v_words
            )
        op = type("Grouped", (splitk.FwOp_S2,), {"NUM_GROUPS": groups})
        out, context = fmha._memory_efficient_attention_forward_requires_grad(inp, op)
        return out, context.lse

    assert_agree(*both(call))


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
def test_merged_partials_agree():
    q, k, v = grouped_qkv(3, 2, 256, torch.float16)

    def call(fmha):
        partial, op = fmha.memory_efficient_attention_partial, fmha.triton_splitk.FwOp
        parts = [partial(q, *x, op=op) for x in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)]
        outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
        return outs, lses, *fmha.merge_attentions(outs, lses, output_dtype=torch.float16)

    assert_agree(*both(call))
