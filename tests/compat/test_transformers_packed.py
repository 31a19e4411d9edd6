"""Sequences that only `position_ids` mark as packed, against each sequence run alone."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accel
from tests.support import oracle
from tests.support.harness import DEVICE, assert_matches, ints, randn
from tests.support.tiny_models import (
    IGNORE_DEPRECATION,
    assert_same,
    logits_of,
    new_cache,
    padding,
    tiny,
    tokens,
)

transformers = pytest.importorskip("transformers")

from accel.compat.transformers import QuantizedKVCache, _positions  # noqa: E402

pytestmark = IGNORE_DEPRECATION

attend = transformers.AttentionInterface()["accel"]
make_mask = transformers.AttentionMaskInterface()["accel"]
ROWS = [[5, 7], [1, 8, 3]]


def positions_of(rows):
    return ints([[i for length in row for i in range(length)] for row in rows], torch.int64)


def each_alone(model, ids, rows, **options):
    pieces = [x for own, row in zip(ids, rows, strict=True) for x in own.split(row)]
    logits = torch.cat([logits_of(model, x[None], **options)[0] for x in pieces])
    return logits.unflatten(0, ids.shape)


@pytest.mark.parametrize(
    ("kind", "cache", "has_mask", "options"),
    [
        ("llama", None, False, {}),
        ("llama", None, True, {"use_cache": False}),
        ("llama", None, False, {"is_causal": False}),
        ("llama", "static", True, {}),
        ("llama", "quantised", False, {}),
        ("gemma2", "static", False, {}),
        ("gpt_oss", None, True, {}),
    ],
)
@torch.no_grad()
def test_position_ids_keep_packed_sequences_apart(kind, cache, has_mask, options):
    model, ids = tiny(kind), tokens(12)
    mask = torch.ones_like(ids) if has_mask else None
    if cache is not None:
        cache = QuantizedKVCache(model.config) if cache == "quantised" else new_cache(cache, model)
    found = logits_of(model, ids, mask, cache, position_ids=positions_of(ROWS), **options)
    assert_same(found, each_alone(tiny(kind, "eager"), ids, ROWS, **options))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_packed_training_has_the_gradients_of_each_sequence_alone():
    model, eager, ids = copy.deepcopy(tiny("mistral")).train(), tiny("mistral", "eager"), tokens(12)
    model.gradient_checkpointing_enable()
    packed = logits_of(model, ids, torch.ones_like(ids), position_ids=positions_of(ROWS))
    found, expected = (
        torch.autograd.grad(logits.square().mean(), owner.model.embed_tokens.weight)[0]
        for logits, owner in ((packed, model), (each_alone(eager, ids, ROWS), eager))
    )
    assert_same(found, expected)


def test_the_offsets_are_found_once_for_all_layers(monkeypatch):
    reads, offsets, read, attention = [], [], _positions._read, accel.attention

    def recording(q, k, v, **options):
        offsets.append(options["cu_seqlens_k"].tolist())
        return attention(q, k, v, **options)

    monkeypatch.setattr(_positions, "_read", lambda *given: reads.append(1) or read(*given))
    monkeypatch.setattr(accel, "attention", recording)
    logits_of(tiny("llama"), tokens(12), position_ids=positions_of(ROWS[:1]))
    assert (len(reads), offsets) == (1, [[0, 5, 12, 17, 24]] * 2)


@pytest.mark.parametrize(
    ("positions", "pads"),
    [
        ([0, 1, 2, 9, 10, 10, 4, 5], "absent"),
        ([3] * 8, "absent"),
        ([0, 0, 0, 0, 1, 2, 0, 1], "left"),
    ],
)
def test_gaps_repeats_and_padding_are_not_packing(positions, pads):
    ids, mask, positions = tokens(8), padding(pads), ints([positions], torch.int64)
    found, expected = (
        logits_of(tiny("llama", name), ids, mask, position_ids=positions)
        for name in ("accel", "eager")
    )
    assert_same(found, expected, mask)


def layer(q, k, v, positions, keep=None, **options):
    sizes = {"batch_size": q.shape[0], "q_length": q.shape[1], "kv_length": q.shape[1]}
    mask = make_mask(**sizes, attention_mask=keep, device=DEVICE)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return attend(None, q, k, v, mask, position_ids=positions, **options)[0]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sets(st.integers(1, 6)), min_size=1, max_size=3), st.booleans())
def test_any_packing_matches_a_block_diagonal_mask(cuts, has_bias):
    rows = [torch.tensor([0, *sorted(row), 8]).diff().tolist() for row in cuts]
    q, k, v = randn(3, len(rows), 8, 2, 16)
    bias = randn(1, 2, 8, 8) if has_bias else None
    sequence = ints([[n for n, length in enumerate(row) for _ in range(length)] for row in rows])
    is_apart = sequence[:, None, :, None] != sequence[:, None, None]
    additive = torch.where(is_apart, -torch.inf, 0.0 if bias is None else bias)
    found = layer(q, k, v, positions_of(rows) + 2, position_bias=bias)
    assert_matches(found, oracle.attention(q, k, v, causal=True, bias=additive)[0])


def test_packing_means_the_same_when_compiled():
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    q, k, v = randn(3, 2, 8, 2, 16)
    packed, whole, ones = positions_of([[3, 5], [8]]), positions_of([[8], [8]]), padding("ones")
    for positions, keep in [
        (packed, None),
        (whole, None),
        (whole, ones),
        (packed, padding("holes")),
    ]:
        arguments = q, k, v, positions, keep if keep is None else keep.bool()
        assert_matches(compiled(*arguments), layer(*arguments))


@pytest.mark.cpu_only  # On a GPU, a failed assertion ends the process's CUDA context.
def test_compiled_with_a_mask_packing_is_refused_rather_than_made_quadratic():
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="pass cu_seq_lens_q"):
        compiled(*randn(3, 2, 8, 2, 16), positions_of([[3, 5], [8]]), padding("ones").bool())
