"""Run by torchrun. Each rank checks its shard against unsharded attention in one process."""

import pytest
import torch
import torch.distributed as dist

import accel
from tests.support import oracle
from tests.support.harness import assert_lse_matches, assert_matches


def check_decode(own, keys):
    q, k, v = torch.randn(2, 3, 3, 15), torch.randn(2, keys, 1, 15), torch.randn(2, keys, 1, 7)
    options = {"causal": True, "softcap": 3.0, "sinks": torch.randn(3)}
    calls, gather = [], accel.distributed._all_gather
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            accel.distributed, "_all_gather", lambda *x: calls.append(gather(*x) or x[1].nbytes)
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


def check_a_rank_with_fresh_empty_keys(rank):
    q, k = torch.randn(1, 2, 1, 8).requires_grad_(), torch.randn(1, 3, 1, 8).requires_grad_()
    own = k if rank else torch.empty(1, 0, 1, 8)
    accel.distributed.attention(q, own, own).square().sum().backward()
    assert (k.grad is not None) == (rank > 0)


def check_refusals():
    x = torch.randn(1, 2, 1, 8)
    decode, train = accel.distributed.decode_attention, accel.distributed.attention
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
    check_a_rank_with_fresh_empty_keys(rank)
    check_refusals()
    dist.destroy_process_group()
    print(f"rank {rank} agrees\n", end="")


if __name__ == "__main__":
    main()
