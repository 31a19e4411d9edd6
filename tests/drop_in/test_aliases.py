"""What the aliases offer beyond the fronts, against the oracle or the formula written out."""

import pytest
import torch

from accel.compat._aliases import bert_padding, flash_attn_3, fmha, rotary, swiglu, xformers_helpers
from accel.compat._aliases import flash_attn_passes as passes
from accel.compat.xformers import memory_efficient_attention, triton_splitk
from tests.support import oracle
from tests.support.harness import DEVICE, assert_lse_matches, assert_matches, ints, qkv, randn


def test_padding_is_taken_out_and_put_back_with_its_gradient():
    x, mask = randn(2, 4, 3).requires_grad_(), ints([[0, 1, 1, 0], [1, 1, 0, 1]])
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(x, mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 2, 5], 3, [2, 3])
    assert offsets.dtype == torch.int32
    assert torch.equal(tokens, x[mask.bool()])
    padded = bert_padding.pad_input(tokens, indices, 2, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0], mask.float())

    *_, offsets, longest, used = bert_padding.unpad_input(x, mask, 1 - mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 4, 8], 4, [2, 3])
    with pytest.raises(RuntimeError, match="expected a mask of shape"):
        bert_padding.unpad_input(x, mask[:, :3])


def test_concatenated_sequences_are_unpadded():
    lengths = ints([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(
        randn(2, 4, 3), lengths
    )
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def turned(x, angles, interleaved=False):
    """x is `[..., S, H, D]`, and `angles` is `[..., S, pairs]`."""
    pairs, out = angles.shape[-1], x.double().clone()
    real = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    z = torch.complex(x.double()[..., real], x.double()[..., imaginary])
    z = z * (1j * angles.double().unsqueeze(-2)).exp()
    out[..., real], out[..., imaginary] = z.real, z.imag
    return out


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_rotary_values_and_gradients(interleaved, inplace):
    x, angles, d_out = randn(2, 3, 2, 8).requires_grad_(), randn(9, 3), randn(2, 3, 2, 8)
    for offsets, rows in (4, [[4, 5, 6]]), (ints([1, 6]), [[1, 2, 3], [6, 7, 8]]):
        expected, given = turned(x, angles[ints(rows)], interleaved), x.clone()
        out = rotary.apply_rotary_emb(
            given, angles.cos(), angles.sin(), interleaved, inplace, offsets
        )
        assert_matches(out.detach(), expected.detach())
        assert torch.equal(given, out if inplace else x)
        assert_matches(*(torch.autograd.grad((y * d_out).sum(), x)[0] for y in (out, expected)))


def test_rotary_restarts_in_each_packed_sequence_and_refuses_a_short_table():
    x, angles = randn(5, 2, 8), randn(4, 4)
    tables = angles.cos(), angles.sin()
    out = rotary.apply_rotary(x, *tables, ints([2, 0]), ints([0, 2, 5]), 3, conjugate=True)
    assert_matches(out, turned(x, -angles[[2, 3, 0, 1, 2]]))
    with pytest.raises(RuntimeError, match="cos: has no rows 0 to 4"):
        rotary.apply_rotary_emb(x[None], *tables)


@pytest.mark.parametrize("scale_base", [None, 8.0])
def test_the_rotary_layer_turns_q_and_k(scale_base):
    layer, packed = rotary.RotaryEmbedding(8, 100, False, scale_base, DEVICE), randn(2, 3, 3, 2, 8)
    positions, depths = ints([[2], [3], [4]]), ints([0, 2, 4, 6]) / 8
    decay = ((depths + 0.4) / 1.4) ** (
        (positions - 2) / scale_base if scale_base else 0 * positions
    )
    q, k, v = packed.unbind(2)
    angles, decay = positions / 100**depths, decay.repeat(1, 2)[:, None]
    expected = torch.stack([turned(q, angles) * decay, turned(k, angles) / decay, v], 2)

    assert_matches(layer(packed.clone(), seqlen_offset=2), expected)
    assert_matches(layer(packed.flatten(2, 3).clone(), None, 2, None, 2), expected.flatten(2, 3))
    q, kv = layer(q.clone(), packed[:, :, 1:].clone(), ints([2, 2]))
    assert_matches(torch.cat([q[:, :, None], kv], 2), expected)
    assert not layer.state_dict()


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_separate_passes_give_each_set_of_keys_its_share(is_packed):
    leaves = [x.requires_grad_() for x in qkv(queries=3, keys=8)]
    (q, k, v), d_out = leaves, randn(2, 3, 4, 16)
    exact, exact_lse = oracle.attention(q, k, v, scale=0.3)
    expected = torch.autograd.grad((exact * d_out).sum(), leaves)

    def laid_out(*tensors):
        return [x.flatten(0, 1) if is_packed else x for x in tensors]

    def layout(keys):
        return (ints([0, 3, 6]), ints([0, keys, 2 * keys]), 3, keys) if is_packed else ()

    forward, backward = passes._flash_attn_forward, passes._flash_attn_backward
    if is_packed:
        forward, backward = passes._flash_attn_varlen_forward, passes._flash_attn_varlen_backward
    terms = 0.0, 0.3, False, -1, -1, 0.0, None, False
    out, lse, _, _ = forward(*laid_out(q, k, v), *layout(8), *terms)
    assert_matches(out, *laid_out(exact.detach()))
    assert_lse_matches(lse, (exact_lse.transpose(0, 1).flatten(1) if is_packed else exact_lse))

    dq = 0
    for keys in slice(0, 4), slice(4, 8):
        inputs = laid_out(q, k[:, keys], v[:, keys])
        shares = [torch.empty_like(x) for x in inputs]
        backward(*laid_out(d_out), *inputs, out, lse, *shares, *layout(4), *terms)
        dq += shares[0]
        for share, whole in zip(shares[1:], expected[1:], strict=True):
            assert_matches(share, *laid_out(whole[:, keys]))
    assert_matches(dq, *laid_out(expected[0]))
    with pytest.raises(NotImplementedError, match="dropout_p"):
        forward(*laid_out(q, k, v), *layout(8), 0.1, *terms[1:])


def test_flash_attention_3s_functions():
    q, k, v = qkv(queries=6, keys=6)
    given = {"softmax_scale": 0.2, "window_size": (2, 0), "softcap": 0.7}
    exact, exact_lse = oracle.attention(q, k, v, scale=0.2, window=(2, 0), softcap=0.7)
    out, lse = flash_attn_3.flash_attn_func(q, k, v, return_attn_probs=True, **given)
    assert_matches(out, exact)
    assert_lse_matches(lse, exact_lse)

    packed = torch.cat([q, k, v], 2)
    assert_matches(flash_attn_3.flash_attn_qkvpacked_func(packed, num_heads_q=4, **given), exact)
    pages = ints([[1], [0]])
    out = flash_attn_3.flash_attn_with_kvcache(q, k.flip(0), v.flip(0), page_table=pages, **given)
    assert_matches(out, exact)

    tokens, offsets, used = [x.flatten(0, 1) for x in (q, k, v)], ints([0, 6, 12]), ints([2, 5])
    out = flash_attn_3.flash_attn_varlen_func(*tokens, offsets, offsets, 6, 6, seqused_k=used)
    assert_matches(out, oracle.attention(q, k, v, kv_lens=used)[0].flatten(0, 1))


@pytest.mark.parametrize(
    "option",
    [{"qv": 1}, {"k_descale": 1}, {"attention_chunk": 4}, {"pack_gqa": False}, {"sm_margin": 8}],
)
def test_flash_attention_3s_other_options_are_refused(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        flash_attn_3.flash_attn_func(*qkv(), **option)


def test_xformers_named_ops_serve_and_a_partial_has_xformers_dtype():
    q, k, v = qkv(queries=3, kv_heads=4, dtype=torch.float16)
    out = memory_efficient_attention(q, k, v, op=fmha.MemoryEfficientAttentionFlashAttentionOp)
    assert_matches(out, oracle.attention(q, k, v)[0])
    assert fmha.memory_efficient_attention_partial(q, k, v)[0].dtype == torch.float16
    split = fmha.memory_efficient_attention_partial(q, k, v, op=triton_splitk.FwOp)
    assert split[0].dtype == torch.float32


def test_xformers_indexing_helpers():
    x, source, scaling, rows = randn(4, 2, 3), randn(2, 2, 3), randn(3), ints([3, 1], torch.int64)
    expected = x.clone()
    expected[rows] += 0.5 * scaling * source
    assert xformers_helpers.scaled_index_add(x, rows, source, scaling, 0.5) is x
    assert_matches(x, expected)
    joined = xformers_helpers.index_select_cat([x[:, 0], source[:, 1]], [rows, rows[1:]])
    assert torch.equal(joined, torch.cat([x[3, 0], x[1, 0], source[1, 1]]))
    assert torch.equal(xformers_helpers.unbind(x, 1)[1], x[:, 1])


@torch.no_grad()
def test_xformers_layers_load_its_checkpoints():
    x, w12, w3 = randn(5, 4), randn(12, 4), randn(4, 6)
    expected = (torch.nn.functional.silu(x @ w12[:6].T) * (x @ w12[6:].T)) @ w3.T
    assert_matches(swiglu.swiglu(x, w12[:6], None, w12[6:], None, w3, None), expected)
    for weights in {"w12.weight": w12}, {"w1.weight": w12[:6], "w2.weight": w12[6:]}:
        layer = swiglu.SwiGLU(4, 6, bias=False, _pack_weights=len(weights) == 1).to(DEVICE)
        layer.load_state_dict(weights | {"w3.weight": w3})
        assert_matches(layer(x), expected)

    norm, twice = xformers_helpers.RMSNorm(4, eps=0.5).to(DEVICE), 2 * x
    expected = twice / (twice.square().mean(-1, keepdim=True) + 0.5).sqrt()
    assert_matches(norm.increment_and_forward_(x, x.clone()), expected)
    assert torch.equal(x, twice)
