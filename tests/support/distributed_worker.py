"""Run by torchrun. Each rank checks its shard against unsharded attention in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import accel
from accel._api import attention as api
from tests.support import oracle
from tests.support.harness import assert_lse_matches, assert_matches


def check_decode(own, keys):
    q, k, v = torch.randn(2, 3, 3, 15), torch.randn(2, keys, 1, 15), torch.randn(2, keys, 1, 7)
    options = {"causal": True, "softcap": 3.0, "sinks": torch.randn(3)}
    calls, gather = [], accel.distributed._decode.all_gather
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            accel.distributed._decode,
            "all_gather",
            lambda *x: calls.append(gather(*x) or x[1].nbytes),
        )
        out, lse = accel.distributed.decode_attention(
            q, k[:, own], v[:, own], return_lse=True, **options
        )
    assert calls == [2 * 3 * 3 * (7 * 4 + 4)]
    expected = oracle.attention(q, k, v, **options)
    assert_matches(out, expected[0])
    assert_lse_matches(lse, expected[1])

    q, k, v = q[:1].half(), accel.quantize_kv(k[:1], "int8"), v[:1].half()
    out = accel.distributed.decode_attention(q, k[:, own], v[:, own])
    assert_matches(out, oracle.attention(q, k, v)[0])


def check_training(own, keys, lengths, **options):
    whole = [
        torch.randn(2, keys, heads, dim).requires_grad_()
        for heads, dim in ((4, 16), (2, 16), (2, 8))
    ]
    sinks, upstream = torch.randn(4).requires_grad_(), torch.randn(2, keys, 4, 8)
    expected = oracle.attention(*whole, sinks=sinks, **options)[0]
    gradients = torch.autograd.grad((expected * upstream).sum(), [*whole, sinks])

    shards = [x.detach()[:, own].requires_grad_() for x in whole]
    out = accel.distributed.attention(*shards, lengths=lengths, sinks=sinks, **options)
    (out * upstream[:, own]).sum().backward()
    d_sinks = sinks.grad
    dist.all_reduce(d_sinks)
    found = [out.detach(), *(x.grad for x in shards), d_sinks]
    wanted = [*(x[:, own] for x in (expected.detach(), *gradients[:3])), gradients[3]]
    torch.testing.assert_close(found, [x.float() for x in wanted], atol=2e-5, rtol=1e-4)


def check_heads(own, keys, lengths, kv_heads, batch, **options):
    """`batch` is () for packed tensors. No rank may attend with more than its share of the keys."""
    sizes = (8, 16), (kv_heads, 16), (kv_heads, 8)
    leaves = [torch.randn(*batch, keys, *size).requires_grad_() for size in sizes]
    terms = {"sinks": torch.randn(8).requires_grad_(), "alibi_slopes": torch.rand(8)}
    d_out, d_lse = torch.randn(*batch, keys, 8, 8), torch.randn(*batch, 8, keys)
    out, lse = oracle.attention(*leaves, **terms, **options)
    loss = (out * d_out).sum() + (lse * d_lse).sum()
    *gradients, d_sinks = torch.autograd.grad(loss, [*leaves, terms["sinks"]])
    wanted = [*(x[..., own, :, :] for x in (out, *gradients)), lse[..., own], d_sinks]

    shards = [x.detach()[..., own, :, :].requires_grad_() for x in leaves]
    with mock.patch.object(api, "attention", wraps=api.attention) as local:
        out, lse = accel.distributed.attention(
            *shards, lengths=lengths, parallel="heads", return_lse=True, **terms, **options
        )
    assert local.call_args.args[1].shape[-2] == max(kv_heads // dist.get_world_size(), 1)
    ((out * d_out[..., own, :, :]).sum() + (lse * d_lse[..., own]).sum()).backward()
    dist.all_reduce(terms["sinks"].grad)
    found = [out, *(x.grad for x in shards), lse, terms["sinks"].grad]
    torch.testing.assert_close(found, [x.float() for x in wanted], atol=2e-5, rtol=1e-4)


def check_a_rank_with_fresh_empty_keys(rank):
    q, k = torch.randn(1, 2, 1, 8).requires_grad_(), torch.randn(1, 3, 1, 8).requires_grad_()
    own = k if rank else torch.empty(1, 0, 1, 8)
    accel.distributed.attention(q, own, own).square().sum().backward()
    assert (k.grad is not None) == (rank > 0)


def check_refusals():
    x = torch.randn(1, 2, 1, 8)
    decode, train = accel.distributed.decode_attention, accel.distributed.attention

    def by_heads(heads, kv_heads, **options):
        q, k = x.expand(-1, -1, heads, -1), x.expand(-1, -1, kv_heads, -1)
        return train(q, k, k, parallel="heads", **options)

    for error, message, call in [
        (ValueError, "window: a rank does not know", lambda: decode(x, x, x, window=(1, 0))),
        (
            ValueError,
            "does not support gradients",
            lambda: decode(x.clone().requires_grad_(), x, x),
        ),
        (ValueError, "newest_rank: expected 0 to", lambda: decode(x, x, x, newest_rank=9)),
        (ValueError, "window: across ranks", lambda: train(x, x, x, window=(1, 1))),
        (TypeError, "v: expected dtype", lambda: train(x, x, x.half())),
        (ValueError, "forward-mode", lambda: torch.func.jvp(train, (x, x, x), (x, x, x))),
        (TypeError, "bias: expected one of", lambda: train(x, x, x, bias=x)),
        (ValueError, "lengths: expected", lambda: train(x, x, x, lengths=[2])),
        (ValueError, "parallel: expected", lambda: train(x, x, x, parallel="ring")),
        (TypeError, "kv_lens: expected one of", lambda: train(x, x, x, kv_lens=x)),
        (ValueError, "q: expected heads that divide", lambda: by_heads(3, 3)),
        (ValueError, "k: expected a multiple or a divisor", lambda: by_heads(12, 3)),
        (ValueError, "sinks: expected all 4", lambda: by_heads(4, 4, sinks=torch.ones(1))),
    ]:
        with pytest.raises(error, match=message):
            call()


def main():
    accel.distributed.init_process_group()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    for lengths in ([9] * ranks, [5, 17, 0, 8][-ranks:]):
        own, keys = slice(sum(lengths[:rank]), sum(lengths[: rank + 1])), sum(lengths)
        check_decode(own, keys)
        check_training(own, keys, None)
        check_training(own, keys, lengths, causal=True, softcap=4.0)
        check_training(own, keys, lengths, causal=True, window=(11, 0), alibi_slopes=torch.rand(4))
        check_heads(own, keys, None, 8, (2,), window=(5, 3), kv_lens=torch.tensor([keys, 7]))
        check_heads(own, keys, lengths, 1, (1,), causal=True, softcap=4.0)
        offsets = torch.tensor([0, 3, 3, keys - 2, keys])
        packed = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "causal": True}
        for kv_heads in (2, 4):
            check_heads(own, keys, lengths, kv_heads, (), **packed)
    check_a_rank_with_fresh_empty_keys(rank)
    check_refusals()
    dist.destroy_process_group()
    print(f"rank {rank} agrees\n", end="")


if __name__ == "__main__":
    main()
