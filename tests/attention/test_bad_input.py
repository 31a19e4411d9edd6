"""Each error names the argument, what was expected and what came."""

import inspect
import re

import pytest
import torch

import accel
from accel._calls.attention import AttentionCall, Options
from tests.support.harness import NAN


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


def ints(values):
    return torch.tensor(values)


PACKED_Q = {"q": zeros(5, 4, 16)}
PACKED_K = {"k": zeros(9, 2, 16), "v": zeros(9, 2, 16)}
CASES = [
    ({"q": None}, TypeError, "q: expected a tensor, got NoneType"),
    ({"k": [1.0]}, TypeError, "k: expected a tensor, got list"),
    ({"q": zeros(2, 1, 4, 16, dtype=torch.int32)}, TypeError, "q: expected dtype torch.float16 or"),
    ({"v": zeros(2, 8, 2, 16).half()}, TypeError, "v: expected dtype torch.float32, got torch.float16"),
    ({"k": zeros(2, 8, 2, 16).to_sparse()}, TypeError, "k: expected a strided tensor"),
    ({"k": zeros(2, 8, 2, 16, device="meta")}, ValueError, "k: expected device cpu, got meta"),
    ({"q": zeros(2, 1, 4, 16, device="meta")}, ValueError, "expected one of cuda, rocm, xpu, cpu, got meta"),
    ({"q": zeros(2, 4, 16)}, ValueError, "q: expected shape [batch, queries, heads, dim], got [2, 4, 16]"),
    ({"k": zeros(3, 8, 2, 16)}, ValueError, "k: expected shape [batch=2, keys, kv_heads, dim=16]"),
    ({"k": zeros(2, 8, 2, 32)}, ValueError, "dim=16], got [2, 8, 2, 32]"),
    ({"v": zeros(2, 9, 2, 16)}, ValueError, "v: expected shape [batch=2, keys=8, kv_heads=2, value_dim]"),
    ({"q": zeros(2, 1, 7, 16)}, ValueError, "multiple of k's 2 heads, got 7"),
    ({"v": zeros(2, 8, 2, 0)}, ValueError, "expected head sizes above 0"),
    ({"kv_lens": [8, 8]}, TypeError, "kv_lens: expected a tensor, got list"),
    ({"kv_lens": zeros(2)}, TypeError, "kv_lens: expected dtype torch.int32 or torch.int64"),
    ({"kv_starts": ints([1])}, ValueError, "kv_starts: expected shape [batch=2], got [1]"),
    ({"kv_lens": ints([8, 9])}, ValueError, "kv_lens[1]: expected 0 to 8, got 9"),
    ({"kv_lens": ints([-1, 0])}, ValueError, "kv_lens[0]: expected 0 to 8, got -1"),
    ({"kv_lens": ints([8, 8]), "kv_starts": ints([0, 1])}, ValueError, "kv_lens[1]: expected 0 to 7"),
    ({"kv_lens": ints([8, 9]), "block_table": ints([[0], [1]])}, ValueError, "expected 0 to 8, got 9"),
    ({"block_table": ints([[0], [2]])}, ValueError, "block_table[1, 0]: expected a page from 0 to 1, got 2"),
    ({"block_table": ints([0, 1])}, ValueError, "block_table: expected shape [batch=2, max_pages]"),
    ({"cu_seqlens_q": ints([0, 1, 2])}, ValueError, "q: expected shape [total_queries, heads, dim]"),
    (PACKED_Q | {"cu_seqlens_q": ints([0, 3, 2])}, ValueError, "rise within 0 to 5, got [0, 3, 2]"),
    (PACKED_Q | {"cu_seqlens_q": ints([-1, 3, 5])}, ValueError, "cu_seqlens_q: expected offsets"),
    (PACKED_Q | {"cu_seqlens_q": ints([0, 1, 5]), "max_seqlen_q": 3}, ValueError, "at least 4, got 3"),
    (PACKED_K | {"cu_seqlens_k": ints([0, 9])}, ValueError, "cu_seqlens_k: expected shape [batch + 1=3]"),
    (PACKED_K | {"cu_seqlens_k": ints([0, 4, 10])}, ValueError, "0 to 9, got [0, 4, 10]"),
    ({"cu_seqlens_k": ints([0, 4, 8]), "block_table": ints([[0], [1]])}, ValueError, "pass kv_lens"),
    ({"max_seqlen_k": 8}, ValueError, "max_seqlen_k: expected None without cu_seqlens_k"),
    ({"bias": zeros(2, 4, 1, 7)}, ValueError, "[2, 4, 1, 8], got [2, 4, 1, 7]"),
    ({"bias": zeros(8, dtype=torch.int64)}, TypeError, "bias: expected dtype"),
    ({"sinks": zeros(2)}, ValueError, "sinks: expected shape [heads=4], got [2]"),
    ({"alibi_slopes": zeros(3, 4)}, ValueError, "alibi_slopes: expected shape [batch=2, heads=4]"),
    ({"scale": NAN}, ValueError, "scale: expected a finite number, got nan"),
    ({"scale": zeros()}, TypeError, "scale: expected a number, got Tensor"),
    ({"causal": "yes"}, TypeError, "causal: expected True or False, got 'yes'"),
    ({"window": 4}, TypeError, "window: expected a pair"),
    ({"window": (-1, -1)}, ValueError, "window (None leaves a side open): expected at least 0, got -1"),
    ({"window": (3.0, 0)}, TypeError, "expected an int, got float"),
    ({"align": "left"}, ValueError, "align: expected 'bottom_right' or 'top_left', got 'left'"),
    ({"softcap": 0.0}, ValueError, "softcap: expected a positive number or None, got 0.0"),
    ({"softcap": 1e39}, ValueError, "softcap: expected a positive number or None, got 1e+39"),
    ({"dropout_p": 1.0}, ValueError, "dropout_p: expected a number in [0, 1), got 1.0"),
    ({"num_splits": 0}, ValueError, "num_splits: expected at least 1, got 0"),
    ({"backend": "cuda"}, ValueError, "backend: expected one of triton, native, ipex, sdpa, reference"),
    ({"draft_mask": zeros(2, 1, 1)}, TypeError, "draft_mask: expected dtype torch.bool"),
    ({"draft_mask": zeros(2, 1, 8).bool()}, ValueError, "draft_mask: expected shape [batch=2, queries=1, queries=1]"),
    ({"batch_invariant": 1}, TypeError, "batch_invariant: expected True or False"),
    ({"batch_invariant": True, "dropout_p": 0.1}, ValueError, "dropout_p: expected 0 with batch_invariant"),
    ({"is_causal": True}, TypeError, "is_causal: unknown option; expected any of kv_lens"),
]  # fmt: skip


@pytest.mark.parametrize(("change", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_input(change, error, message):
    good = {"q": zeros(2, 1, 4, 16), "k": zeros(2, 8, 2, 16), "v": zeros(2, 8, 2, 16)}
    accel.attention(**good, window=(3, 0))
    accel.attention(**good)  # A remembered plan must not let the bad call through.
    with pytest.raises(error, match=re.escape(message)):
        accel.attention(**good | change)


def test_the_signature_and_the_type_hints_list_every_option():
    names = (*AttentionCall._fields, "out")
    assert tuple(inspect.signature(accel.attention).parameters) == names
    assert {*Options.__annotations__, "return_lse"} == set(names[3:])
    assert all(name in accel.attention.__doc__ for name in names)
