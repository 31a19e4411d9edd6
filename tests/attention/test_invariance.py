"""With `batch_invariant`, a sequence's result has the same bits in any company."""

from itertools import accumulate, pairwise

import pytest
import torch

import accel
from accel._calls.validate import validate
from accel._platform.device import TARGETS
from accel._samples.workload import Workload
from accel._tuning.config import Config
from tests.support.caches import in_kind
from tests.support.harness import DEVICE, KERNELS, Harness, ints, qkv, randn

ON_GPU = DEVICE.type != "cpu"
# The interpreter is slow. Its sequence is long enough for three splits.
KEYS, BATCH = (4096, 64) if ON_GPU else (1100, 3)
backends = pytest.mark.parametrize("backend", KERNELS + ["sdpa", "reference"] * (not ON_GPU))


def invariant(backend, *tensors, **options):
    return accel.attention(
        *tensors, batch_invariant=True, return_lse=True, backend=backend, **options
    )


@backends
@pytest.mark.parametrize("kind", [None, "int4 in 4"])
@pytest.mark.parametrize("options", [{}, {"window": (700, 0)}, {"num_splits": 30}], ids=str)
def test_alone_and_in_a_ragged_batch(backend, kind, options):
    q, k, v = qkv(BATCH, keys=2 * KEYS, kv_heads=1, dim=64)
    if ON_GPU:
        q, k, v = (x.bfloat16() for x in (q, k, v))
    k, v = in_kind(k, kind), in_kind(v, kind)
    lens = torch.randint(2 * KEYS if ON_GPU else 99, (BATCH,)).int().to(DEVICE)
    lens[1] = KEYS
    together = invariant(backend, q, k, v, kv_lens=lens, **options)
    alone = invariant(backend, q[1:2], k[1:2, :KEYS], v[1:2, :KEYS], kv_lens=lens[1:2], **options)
    assert all(torch.equal(a[1:2], b) for a, b in zip(together, alone, strict=True))
    Harness(backend).check(q[1:2], k[1:2, :KEYS], v[1:2, :KEYS], batch_invariant=True, **options)


@backends
def test_packed_queries_and_pages_beside_a_prefill_and_padding(backend):
    width = -(-KEYS // 16)
    _, k, v = qkv(3 * width, keys=16, kv_heads=1)
    q, table = randn(80, 4, 16), torch.randperm(3 * width).view(3, -1).to(DEVICE)

    def first_sequence(counts, lens, total, **bounds):
        options = {"cu_seqlens_q": ints([0, *accumulate(counts)]), "kv_lens": ints(lens)}
        options |= {"block_table": table[: len(lens)], "causal": True, **bounds}
        return invariant(backend, q[:total], k, v, **options)[0][:2]

    alone = first_sequence([2], [KEYS], 2)
    assert torch.equal(alone, first_sequence([2, 70, 1], [KEYS, 90, 5], 73))
    assert torch.equal(alone, first_sequence([2], [KEYS], 80, max_seqlen_q=2))


@pytest.mark.parametrize("backend", KERNELS)
def test_with_one_split_a_prompt_may_be_cut_anywhere(backend):
    _, k, v = qkv(5, keys=16, kv_heads=1)
    q, table = randn(73, 4, 16), torch.randperm(5)[None].to(DEVICE)
    if ON_GPU:
        q, k, v = (x.bfloat16() for x in (q, k, v))
    # NumPy's sums depend on a row's place in its tile, so the interpreter is cut between tiles.
    cuts = [0, 4, 36, 72, 73] if backend == "triton" and not ON_GPU else [0, 1, 38, 71, 72, 73]

    def chunk(start, end):
        options = {"cu_seqlens_q": ints([0, end - start]), "max_seqlen_q": end - start}
        options |= {"block_table": table, "kv_lens": ints([end]), "causal": True, "num_splits": 1}
        return invariant(backend, q[start:end], k, v, **options)[0]

    assert torch.equal(chunk(0, 73), torch.cat([chunk(*ends) for ends in pairwise(cuts)]))


def test_without_it_the_kernels_sums_depend_on_the_batch(triton):
    """Or the tests above could not fail."""
    q, k, v = qkv(BATCH, keys=KEYS, kv_heads=1)
    assert not torch.equal(triton(q, k, v)[1:2], triton(q[1:2], k[1:2], v[1:2]))


@pytest.mark.gpu
def test_a_fallback_that_cannot_read_lengths_refuses():
    with pytest.raises(accel.BackendError, match="batch_invariant"):
        invariant("sdpa", *qkv(), kv_lens=ints([3, 4]))


@pytest.mark.parametrize(
    "model", [{}, {"q_heads": 128, "kv_heads": 1, "head_dim": 576, "value_dim": 512}]
)
@pytest.mark.parametrize("queries", [1, 4096])
def test_scratch_is_a_few_megabytes_for_each_sequence(model, queries):
    from accel.kernels.splitk.launch import SplitK

    call = Workload((1 << 17,) * 8, queries=queries, **model).call("meta")
    call = call._replace(batch_invariant=True)
    launch = SplitK(call, validate(call), TARGETS["sm90"], Config(16, 32, 1, 3, 8))
    assert 4 * launch.scratch_floats <= 8 * 2.3e6


@backends
def test_tiles_of_queries_share_a_sequences_splits(backend):
    q, k, v = qkv(queries=40, keys=KEYS, heads=1, kv_heads=1)
    offsets = ints([0, 20, 21])
    Harness(backend).check(q.flatten(0, 1)[:21], k, v, cu_seqlens_q=offsets, batch_invariant=True)


@backends
def test_rows_that_are_not_aligned(backend):
    tensors = qkv(batch=3, keys=37, heads=1, kv_heads=1, dim=7)
    alone = invariant(backend, *(x[1:2].clone() for x in tensors))[0]
    assert torch.equal(alone, invariant(backend, *tensors)[0][1:2])
