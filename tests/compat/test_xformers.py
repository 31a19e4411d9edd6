"""The xformers front against plain attention. `test_xformers_peer` compares it with xformers."""

import re

import pytest
import torch

import accel
from accel.compat import xformers as fmha
from accel.compat.xformers import attn_bias, triton_splitk
from accel.compat.xformers.attn_bias import BlockDiagonalCausalWithOffsetPaddedKeysMask as Decode
from accel.compat.xformers.triton_splitk import FwOp, InputsFp8
from accel.op_builder.attention.op import attend_view
from tests.support.harness import (
    DEVICE,
    INF,
    NAN,
    ROOT,
    assert_lse_matches,
    assert_matches,
    ints,
    randn,
)
from tests.support.xformers_cases import (
    CLASSES,
    DIM,
    EVEN,
    GROUPS,
    HEADS,
    KEYS,
    PADDING,
    STARTS,
    TABLE,
    UNEVEN,
    case,
    grouped_qkv,
    packed_cache,
    shared,
    tensor_bias,
)

pytestmark = pytest.mark.filterwarnings("ignore::accel.FallbackWarning")

attention, forward = fmha.memory_efficient_attention, fmha.memory_efficient_attention_forward
partial, backward = (
    fmha.memory_efficient_attention_partial,
    fmha.memory_efficient_attention_backward,
)


def plain(q, k, v, bias=None, scale=None):
    """The output and LSE in fp64, for BMK, BMHK or BMGHK."""
    q, k, v = (x.double().movedim(1, -2) for x in (q, k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if isinstance(bias, fmha.AttentionBias):
        bias = bias.materialize(scores.shape, device=DEVICE)
    scores = scores if bias is None else scores + bias
    return (scores.softmax(-1) @ v).movedim(-2, 1), scores.logsumexp(-1)


def gradients(out, inputs):
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2))
    return torch.autograd.grad(out, inputs, weights.to(out))


def assert_all_match(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert_matches(x, y)


@pytest.fixture
def core_calls(monkeypatch):
    """The tensors and options of each call that the front makes to accel's attention."""
    calls, core, unspied = [], accel.attention, attend_view

    def spy(q, k, v, **options):
        calls.append({"q": q, "k": k, "v": v, **options})
        return core(q, k, v, **options)

    def view_spy(q, k, v, options, view):
        viewed = view.function(q, k, v, *view.arguments)
        calls.append(dict(zip("qkv", viewed, strict=True)) | options)
        return unspied(q, k, v, options, view)

    monkeypatch.setattr(accel, "attention", spy)
    monkeypatch.setattr("accel.compat.xformers._lowering.attend_view", view_spy)
    return calls


@pytest.mark.parametrize(
    ("name", "lengths"),
    [(name, UNEVEN) for name in CLASSES] + [(n, EVEN) for n in CLASSES if "BlockDiagonal" in n],
)
def test_each_bias_attends_as_it_materialises(name, lengths):
    bias, *sizes = case(name, lengths=lengths)
    q, k, v = grouped_qkv(*sizes)
    expected, expected_lse = plain(q, k, v, bias)
    out, lse = partial(q, k, v, bias, op=FwOp)
    assert_matches(out, expected)
    assert_lse_matches(lse, expected_lse)
    assert lse.is_contiguous()


@pytest.mark.parametrize("name", CLASSES)
def test_each_bias_has_gradients_for_each_head_of_an_expanded_leaf(name):
    bias, *sizes = case(name)
    inputs = [x.requires_grad_() for x in grouped_qkv(*sizes)]
    expected = gradients(plain(*inputs, bias)[0], inputs)
    assert_all_match(gradients(attention(*inputs, bias), inputs), expected)


@pytest.mark.parametrize("heads", [(), (4,), (1, 4), (2, 2)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_each_layout(heads, has_bias):
    q, k, v = randn(2, 3, *heads, 24), randn(2, 7, *heads, 24), randn(2, 7, *heads, 8)
    bias = randn(2, *heads, 3, 7) if has_bias else None
    expected, expected_lse = plain(q, k, v, bias, 0.4)
    if has_bias and heads == (1, 4):
        bias = bias[:, 0]
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, bias, scale=0.4)
    assert_matches(out, expected)
    assert_lse_matches(lse, expected_lse if heads else expected_lse[:, None])


def test_gradients_reach_a_bias_and_the_base_of_shared_heads():
    inputs = q, k, v, bias = [
        x.requires_grad_()
        for x in (randn(2, 3, 4, 16), randn(2, 7, 1, 16), randn(2, 7, 1, 16), randn(2, 4, 3, 7))
    ]
    arguments = q, k.expand(2, 7, 4, 16), v.expand(2, 7, 4, 16), bias
    expected = gradients(plain(*arguments)[0], inputs)
    assert_all_match(gradients(attention(*arguments), inputs), expected)
    assert not forward(*arguments).requires_grad
    assert not forward(q.detach(), q.detach(), q.detach(), bias[..., :3]).requires_grad


def test_decoding_reaches_the_core_dense_compact_and_uncopied(core_calls):
    bias = Decode.from_seqlens([1, 1, 1], PADDING, KEYS)
    q, k, v = grouped_qkv(1, 3, 3 * PADDING)
    assert_matches(forward(q, k, v, bias), plain(q, k, v, bias)[0])
    assert_matches(
        forward(q[:, :, 0], k[:, :, 0], v[:, :, 0], bias), plain(q, k, v, bias)[0][:, :, 0]
    )
    for call, groups in zip(core_calls, (GROUPS, 1), strict=True):
        assert call["q"].shape == (3, 1, groups * HEADS, DIM)
        assert call["k"].shape == (3, PADDING, groups, DIM)
        assert call["k"].data_ptr() == k.data_ptr()
        assert call["kv_lens"] is bias.k_seqinfo.seqlen


def test_heads_that_only_the_keys_share():
    q, k, v = grouped_qkv(2, 1, 9)
    v = randn(*v.shape)
    assert_matches(forward(q, k, v), plain(q, k, v)[0])


def test_lengths_updated_in_place_and_nan_beyond_them():
    bias, (q, k, v) = Decode.from_seqlens([1, 1], 16, [3, 4]), grouped_qkv(1, 2, 32)
    lengths = bias.k_seqinfo.seqlen
    expected = [plain(q, k, v, Decode.from_seqlens([1, 1], 16, n))[0] for n in ([4, 5], [9, 1])]
    k[:, 9:16, :, 0] = v[:, 9:16, :, 0] = NAN
    forward(q, k, v, bias)
    lengths += 1
    assert_matches(forward(q, k, v, bias), expected[0])
    bias.k_seqinfo.from_seqlens_padded_inplace([9, 1])
    assert_matches(forward(q, k, v, bias), expected[1])


def test_packed_lengths_updated_in_place():
    bias, tensors = fmha.BlockDiagonalMask.from_seqlens([5, 1, 2]), grouped_qkv(1, 8, 8)
    bias.q_seqinfo.from_seqlens_inplace([2, 3, 3])
    expected = plain(*tensors, fmha.BlockDiagonalMask.from_seqlens([2, 3, 3]))[0]
    assert_matches(forward(*tensors, bias), expected)


@pytest.mark.graphs
def test_a_replay_reads_the_new_lengths():
    bias, (q, k, v) = Decode.from_seqlens([1, 1, 1], PADDING, [1, 1, 1]), grouped_qkv(1, 3, 384)
    lengths = bias.k_seqinfo.seqlen
    assert lengths.is_cpu
    forward(q, k, v, bias)
    assert lengths.device == DEVICE
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = forward(q, k, v, bias)
    lengths.copy_(ints(KEYS))
    graph.replay()
    assert_matches(out, plain(q, k, v, Decode.from_seqlens([1, 1, 1], PADDING, KEYS))[0])
    assert_matches(forward(q.cpu(), k.cpu(), v.cpu(), bias), out.cpu())
    assert lengths.device == DEVICE


@pytest.mark.parametrize("name", CLASSES)
def test_to_moves_every_tensor_of_a_copy(name):
    def devices(x):
        if isinstance(x, torch.Tensor):
            return {x.device.type}
        return set().union(*map(devices, getattr(x, "__dict__", {}).values()))

    bias = case(name).bias
    before, moved = devices(bias), bias.to("meta")
    assert type(moved) is type(bias)
    assert devices(moved) == ({"meta"} if before else set())
    assert devices(bias) == before


@pytest.mark.parametrize("starts", [[9, 2, 0], [9, 2, 0, 384]])
def test_paged_gappy_keys_from_lengths(starts):
    kind = attn_bias.PagedBlockDiagonalCausalWithOffsetGappyKeysMask
    bias, same = kind.from_seqlens(UNEVEN, starts, KEYS, ints(TABLE), 64), case(kind.__name__).bias
    assert bias.k_seqinfo.seqlen.tolist() == [79, 7, 128]
    tensors = grouped_qkv(1, 8, 384)
    assert_matches(forward(*tensors, bias), plain(*tensors, same)[0])


def test_small_pages_and_many_queries():
    bias = Decode.from_seqlens([20, 1], 24, [23, 2])
    kind = attn_bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
    paged, (q, k, v) = bias.make_paged(ints(range(16)).view(2, 8), 3, kind), grouped_qkv(1, 21, 48)
    assert_matches(forward(q, k, v, paged, op=FwOp), plain(q, k, v, bias)[0])


def test_no_keys_and_no_queries():
    q, k, v = grouped_qkv(1, 2, 16)
    out, lse = partial(q, k, v, Decode.from_seqlens([1, 1], 8, [0, 3]))
    assert not out[:, 0].any()
    assert (lse[..., 0] == -INF).all()
    assert (partial(q, k[:, :0], v[:, :0])[1] == -INF).all()
    assert partial(q[:, :0], k, v)[1].shape == (1, GROUPS, HEADS, 0)
    assert forward(q[:0], k[:0], v[:0]).shape == (0, *q.shape[1:])


def test_tensor_lists_are_packed_and_split():
    tensors = [randn(2, 3, 2, 16), randn(1, 5, 2, 16)]
    bias, x = fmha.BlockDiagonalMask.from_tensor_list(tensors)
    outs = bias.to(DEVICE).split(attention(x, x, x, bias))
    assert_all_match(outs, [plain(x, x, x)[0] for x in tensors])
    keys = [randn(2, 4, 2, 16), randn(1, 1, 2, 16)]
    bias, q, k, v = fmha.BlockDiagonalMask.from_tensor_lists_qkv(tensors, keys, keys)
    assert_all_match(bias.split_kv(k), keys)
    expected = [plain(x, y, y)[0] for x, y in zip(tensors, keys, strict=True)]
    assert_all_match(bias.split_queries(attention(q, k, v, bias)), expected)


def test_output_dtypes_whatever_autocast_says():
    q, k, v = grouped_qkv(2, 1, 9, torch.float16)
    assert forward(q, k, v).dtype == torch.float16
    assert partial(q, k, v)[0].dtype == torch.float32
    assert partial(q, k, v, output_dtype=torch.float16)[0].dtype == torch.float16
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert attention(q, k, v).dtype == torch.float16
        assert attention(q, k, v, output_dtype=torch.float32).dtype == torch.float32


def test_dropout():
    q, ones = randn(1, 64, 2, 16), torch.ones(1, 1, 2, 16, device=DEVICE)
    assert set(attention(q, ones, ones, p=0.5).round(decimals=3).unique().tolist()) == {0, 2}


@pytest.mark.parametrize("heads", [(), (2,), (2, 2)])
def test_backward_of_each_part_honours_the_merged_output(heads):
    inputs = q, k, v = [randn(2, n, *heads, 16).requires_grad_() for n in (5, 9, 9)]
    if len(heads) == 2:
        inputs = q, k, v = [x.requires_grad_() for x in grouped_qkv(2, 5, 9)]
    bias = randn(2, *heads, 5, 9)
    bias[..., 0, :4] = -INF
    out, lse = plain(q, k, v, bias, 0.3)
    grad, lse = randn(*out.shape), lse if heads else lse[:, None]
    expected = torch.autograd.grad(out, inputs, grad.double())
    with torch.no_grad():
        dq, dk, dv = zip(
            *(
                backward(
                    grad, out.float(), lse.float(), q, k[:, n], v[:, n], bias[..., n], scale=0.3
                )
                for n in (slice(4), slice(4, 9))
            ),
            strict=True,
        )
    assert_all_match([sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)], expected)


@pytest.mark.parametrize("lengths", [EVEN, UNEVEN])
def test_backward_of_packed_sequences(lengths):
    bias, *sizes = case("BlockDiagonalCausalMask", lengths=lengths)
    inputs = [x.requires_grad_() for x in grouped_qkv(*sizes)]
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*inputs, bias)
    assert not out.requires_grad
    grad = randn(*out.shape)
    expected = torch.autograd.grad(plain(*inputs, bias)[0], inputs, grad.double())
    assert_all_match(backward(grad, out, lse, *inputs, bias), expected)


def parts_of(q, k, v):
    """The outputs and LSEs of three partial attentions, of which the last has no keys."""
    parts = [partial(q, k[:, n], v[:, n]) for n in (slice(4), slice(4, None), slice(0))]
    return [out for out, _ in parts], [lse for _, lse in parts]


@pytest.mark.parametrize("heads", [(4,), (2, 2)])
def test_merge_and_its_gradients(heads):
    inputs = [randn(2, n, *heads, 16).requires_grad_() for n in (3, 9, 9)]
    expected, expected_lse = plain(*inputs)
    outs, lses = parts_of(*inputs)
    out, lse = fmha.merge_attentions(outs, lses)
    assert_matches(out, expected.detach())
    assert_lse_matches(lse, expected_lse)
    assert_all_match(gradients(out, inputs), gradients(expected, inputs))
    with pytest.raises(ValueError, match=r"^write_lse"):
        fmha.merge_attentions(outs, lses, write_lse=False)

    outs, lses = torch.stack(outs).detach(), torch.stack(lses).detach().double()
    out, lse = fmha.merge_attentions(outs, lses, False, torch.float16)
    assert (out.dtype, lse) == (torch.float16, None)
    assert_matches(out, expected.detach())
    out, lse = fmha.merge_attentions(outs.half(), lses, output_dtype=torch.float32)
    assert lse.dtype == torch.float64
    assert_matches(out, fmha.merge_attentions(outs.half().float(), lses)[0])


def test_the_merges_of_triton_splitk():
    q, k, v = grouped_qkv(2, 3, 9)
    expected, expected_lse = plain(q, k, v)
    outs, lses = parts_of(q, k, v)
    outs[2].fill_(NAN)
    outs = [x.movedim(1, 3) for x in outs]
    out, lse = torch.empty_like(q), torch.empty_like(lses[0])
    triton_splitk.merge_attentions(out, lse, torch.stack(outs, 3), torch.stack(lses, 3))
    assert_matches(out, expected)
    assert_lse_matches(lse, expected_lse)

    leaves = [x.requires_grad_() for x in outs + lses]
    merged = triton_splitk.merge_attentions_varargs(outs, lses, True, None, 2, 3, 2, 2, DIM)
    assert_all_match(merged, [expected, expected_lse])
    grads = [randn(*x.shape) for x in merged]
    with torch.no_grad():
        d_outs, d_lses = triton_splitk.merge_attentions_varargs_backward(
            outs, lses, *merged, *grads
        )
    assert_all_match(d_outs + d_lses, torch.autograd.grad(merged, leaves, grads))


@pytest.mark.parametrize(("format", "groups"), [("int4", 1), ("int4", 4), ("fp8", 1)])
@pytest.mark.parametrize(
    "name", [Decode.__name__, "BlockDiagonalGappyKeysMask", "PagedBlockDiagonalPaddedKeysMask"]
)
def test_packed_caches(format, groups, name, core_calls):
    bias, _, queries, keys = case(name, lengths=EVEN)
    q = randn(1, queries, GROUPS, HEADS, DIM, dtype=torch.float16)
    (k, k_words, k_values), (v, v_words, v_values) = (
        packed_cache(format, keys, groups) for _ in "kv"
    )
    op = type("Grouped", (FwOp,), {"NUM_GROUPS": groups})
    inp = InputsFp8(q, k, v, bias, k_fp8_scale_shift=k_words, v_fp8_scale_shift=v_words)
    assert op.supports(inp)
    out = fmha._memory_efficient_attention_forward(inp, op)
    assert_matches(out, plain(q, k_values, v_values, bias)[0])
    assert core_calls[0]["k"].shape[-2] == GROUPS
    assert core_calls[0]["k"].data.untyped_storage().data_ptr() == k.untyped_storage().data_ptr()


def test_split_counts_reach_the_core(core_calls):
    class ByLength(FwOp):
        @classmethod
        def get_split_k(cls, B, G, H, Mk, Mq, page_size, is_paged=False):
            assert (B, G, H, Mq, is_paged) == (2, GROUPS, 1, 1, False)
            return Mk // 3

    tensors, bias = grouped_qkv(2, 1, 9), tensor_bias(2, 1, 9)
    for op in (FwOp, triton_splitk.FwOp_S4, triton_splitk.FwOp_Map[48], ByLength):
        assert_matches(attention(*tensors, bias, op=(op, None)), plain(*tensors, bias)[0])
    assert [call.get("num_splits") for call in core_calls] == [None, 4, 48, 3]
    assert FwOp.get_operator(4) is triton_splitk.FwOp_S4
    assert FwOp.get_split_k(1, 8, 1, 32768, 1, 0) > FwOp.get_split_k(256, 8, 1, 32768, 1, 0) == 1


def test_tile_settings_warn():
    with pytest.warns(UserWarning, match=r"^BLOCK_N, NUM_WARPS: no effect"):
        op = FwOp.get_operator(3, block_m=16, block_n=32, num_warps=8)
    assert (op.SPLIT_K, op.BLOCK_N, op.NAME) == (3, 32, "triton_splitK3")


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("SUPPORTED_DEVICES", {"mtia"}, "device"),
        ("SUPPORTED_DTYPES", {torch.float16}, "dtype"),
        ("SUPPORTED_MAX_K", 16, "head sizes"),
        ("SUPPORTED_ATTN_BIAS_TYPES", (torch.Tensor,), "attn_bias"),
        ("SUPPORTS_BMGHK", False, "BMGHK"),
        ("SUPPORTS_CUSTOM_SCALE", False, "scale"),
        ("SUPPORTS_OUTPUT_DTYPE", False, "output_dtype"),
        ("SUPPORTS_PARTIAL", False, "partial"),
        ("NUM_GROUPS", 2, "NUM_GROUPS"),
        ("NUM_GROUPS", 3, "NUM_GROUPS"),
        ("SPLIT_K", 0, "SPLIT_K"),
    ],
)
def test_a_subclass_refuses_what_it_rules_out(setting, value, named):
    op = type("Narrow", (FwOp,), {setting: value})
    with pytest.raises(ValueError, match=named):
        partial(*grouped_qkv(1, 1, 4), scale=1.0, output_dtype=torch.float16, op=op)


class Custom(fmha.LowerTriangularMask):
    pass


def bad_calls():
    q, k, v = (torch.zeros(1, n, 2, 16, device=DEVICE) for n in (2, 8, 8))
    rows, words = ints([0]).expand(1, 8, 2, 4).contiguous(), ints([0]).expand(1, 8, 2)
    lse, table = q[..., 0].mT, ints([[0]])
    packed, paged = fmha.BlockDiagonalMask.from_seqlens, attn_bias.PagedBlockDiagonalPaddedKeysMask
    gappy = attn_bias.BlockDiagonalGappyKeysMask.from_seqlens
    paged_gappy = attn_bias.PagedBlockDiagonalGappyKeysMask
    value_errors = [
        ("query", lambda: forward(q[0, 0], k[0, 0], v[0, 0])),
        ("key", lambda: forward(q, k[:, :, :1], v[:, :, :1])),
        ("key", lambda: forward(q, k, v[:, :7])),
        ("key", lambda: forward(q, k.half(), v.half())),
        ("key", lambda: forward(q, rows, rows)),
        ("key", lambda: forward(q, k, v, Decode.from_seqlens([1, 1], 3, [1, 1]))),
        ("key", lambda: forward(q, k, v, paged.from_seqlens([2], [2], table, 3))),
        ("query", lambda: forward(q, k, v, packed([1, 2], [4, 4]))),
        ("query", lambda: forward(*(torch.cat([x, x]) for x in (q, k, v)), packed([2], [8]))),
        ("attn_bias", lambda: forward(q, k, v, q.new_zeros(2, 8))),
        ("attn_bias", lambda: forward(q, k, v, q.new_zeros(1, 2, 2, 8).bool())),
        ("p", lambda: forward(q, k, v, p=1.5)),
        ("output_dtype", lambda: forward(q, k, v, output_dtype=torch.int8)),
        ("op", lambda: forward(q, k, v, p=0.5, op=FwOp)),
        ("op", lambda: forward(q, k, v, Custom(), op=FwOp)),
        ("op", lambda: forward(q, k, v, op=int)),
        ("op", lambda: attention(q, k, v, op=FwOp)),
        ("op", lambda: attention(q, k, v, op=(FwOp, FwOp))),
        ("op", lambda: backward(q, q, lse, q, k, v, op=FwOp)),
        ("lse", lambda: backward(q, q, lse[:, 0], q, k, v)),
        ("lse_split", lambda: fmha.merge_attentions([q, q], [lse])),
        ("attn_split", lambda: fmha.merge_attentions([q, k], [lse, lse])),
        ("v_fp8", lambda: FwOp.apply(InputsFp8(q, rows, rows, k_fp8_scale_shift=words), False)),
        ("window_size", lambda: packed([2]).make_local_attention(0)),
        ("window_left", lambda: attn_bias.LocalAttentionFromBottomRightMask(-1, 0)),
        ("kv_seqlen", lambda: packed([1, 3], [4, 2]).make_causal_from_bottomright()),
        ("kv_seqstarts", lambda: gappy([1, 1], STARTS, [1, 1])),
        ("block_tables", lambda: paged.from_seqlens([1], [9], table, 8)),
        ("notional_padding", lambda: gappy([1], [0, 8], [1]).make_paged(table, 8, 9, paged_gappy)),
        ("paged_type", lambda: gappy([1], [0, 8], [1]).make_paged(table, 8, 8, paged)),
        ("shape", lambda: packed([2]).materialize((2, 3))),
    ]
    return [(ValueError, *row) for row in value_errors] + [
        (AssertionError, "kv_seqlen", lambda: Decode.from_seqlens([1], 4, [5])),
        (AssertionError, "q_seqlen", lambda: packed(ints([1]))),
        (RuntimeError, "window_size", lambda: packed([4], [2]).make_local_attention(2)),
        (NotImplementedError, "attn_bias", lambda: forward(q, k, v, Custom())),
        (NotImplementedError, "query", lambda: forward(q.long(), k.long(), v.long())),
        (NotImplementedError, "p", lambda: partial(q, k, v, p=0.5)),
        (NotImplementedError, "p", lambda: backward(q, q, lse, q, k, v, p=0.5)),
    ]


@pytest.mark.parametrize(("error", "named", "call"), bad_calls())
def test_bad_input_is_refused_by_name(error, named, call):
    with pytest.raises(error, match=f"^{named}"):
        call()


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def test_one_compiled_graph_decodes_every_length_and_batch():
    step = compiled(lambda q, k, v, bias: forward(q, k, v, bias, op=FwOp), dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([3, 9, 4], [1, 2, 16, 5, 7], [4] * 6):
            bias = Decode.from_seqlens([1] * len(lengths), 16, lengths)
            tensors = grouped_qkv(1, len(lengths), 16 * len(lengths))
            assert_matches(step(*tensors, bias), plain(*tensors, bias)[0])


def test_every_layout_of_sequences_compiles():
    class Narrow(FwOp):
        SUPPORTED_MAX_K = DIM

    def step(q, k, v, gappy, paged, fp8):
        packed = fmha.BlockDiagonalMask.from_seqlens(UNEVEN, [100, 200, 84]).make_causal()
        biases = packed, gappy, paged, fmha.LowerTriangularMask()
        parts = [partial(q, k, v, bias, op=Narrow) for bias in biases]
        merged = fmha.merge_attentions([x for x, _ in parts], [x for _, x in parts])
        inp = InputsFp8(q, fp8[0], fp8[0], paged, 0.0, None, None, False, fp8[1], fp8[1])
        return *merged, fmha._memory_efficient_attention_forward(inp, None)

    gappy, paged = (case(x + "BlockDiagonalGappyKeysMask").bias for x in ("", "Paged"))
    arguments = *grouped_qkv(1, 8, 384), gappy, paged, packed_cache("fp8", 384)[:2]
    assert_all_match(compiled(step)(*arguments), step(*arguments))


def test_compiled_training():
    bias, *sizes = case("BlockDiagonalCausalMask")
    batch, queries, keys = sizes
    inputs = randn(batch, queries, GROUPS, HEADS, DIM), randn(batch, keys, GROUPS, DIM)
    q, kv = (x.requires_grad_() for x in inputs)
    out = compiled(lambda q, kv, bias: attention(q, shared(kv), shared(kv), bias))(q, kv, bias)
    expected = plain(q, shared(kv), shared(kv), bias)[0]
    assert_all_match(gradients(out, inputs), gradients(expected, inputs))


def test_the_manuals_example_runs():
    page, names = (ROOT / "docs/xformers.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["out"].shape == names["q"].shape


def test_a_buffer_with_room_for_even_sequences_does_not_make_them_even():
    q, bias = randn(1, 8, 2, 16), fmha.fmha.BlockDiagonalMask.from_seqlens([3, 4], device=DEVICE)
    compiled = torch.compile(fmha.memory_efficient_attention, backend="eager", fullgraph=True)
    expected = fmha.memory_efficient_attention(*[q[:, :7]] * 3, bias)
    assert_matches(compiled(q, q, q, bias)[:, :7], expected)


def test_the_backward_function_works_in_inference_mode():
    def gradients(*qkv):
        out, lse = fmha.memory_efficient_attention_forward_requires_grad(*qkv)
        return fmha.memory_efficient_attention_backward(out, out, lse, *qkv)

    qkv = randn(3, 1, 5, 2, 16)
    with torch.inference_mode():
        found = gradients(*qkv.clone())
    assert_matches(torch.stack(found), torch.stack(gradients(*qkv)))


def test_there_are_twenty_classes_and_each_has_a_case():
    assert len(CLASSES) == 20
    assert [type(case(name).bias).__name__ for name in CLASSES] == CLASSES
