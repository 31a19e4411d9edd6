"""The Hopper launches that are plain Triton, on any device. Torch stands in for the Gluon one."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from accel._calls.attention import AttentionCall
from accel._calls.validate import validate
from accel._platform.device import TARGETS
from accel.op_builder.attention.backends import flash
from tests.support import oracle
from tests.support.harness import DEVICE, NAN, assert_lse_matches, assert_matches, qkv
from tests.support.steps import step, without_nan

triton = pytest.importorskip("triton", "3.6")

import triton.language as tl  # noqa: E402

from accel.kernels.attention.arguments import Args  # noqa: E402
from accel.kernels.hopper import launch  # noqa: E402
from accel.kernels.hopper.schedule import (  # noqa: E402
    describe_key_piece,
    describe_piece,
    find_sequence,
    total_of,
)
from accel.kernels.runtime.kernel import Runtime  # noqa: E402

CARD = replace(TARGETS["sm90"], compute_units=12)
MOST_PIECES = 512


@triton.jit
def list_pieces(ptr, stride, size, term, grid, C: tl.constexpr):
    """Leaves each piece of both queues as a row of 8 numbers in `lse`."""
    args, row = Args(ptr, stride, size, term, grid), ptr.lse
    for queue in tl.static_range(2):
        for ticket in range(total_of(args, queue)):
            b, number = find_sequence(args, queue, ticket, size.batch * 0, tl.arange(0, 4))
            x = (
                describe_key_piece(args, b, number, C)
                if C.owns_keys
                else describe_piece(args, b, number, C)
            )
            fields = (
                x.seq.q_start,
                x.seq.q_len,
                b,
                x.kv_head,
                x.q_tile,
                x.first_key,
                x.end_key,
                x.tiles if C.owns_keys else x.partial,
            )
            for i in tl.static_range(8):
                tl.store(row + i, fields[i].to(tl.float32))
            row += 8


def scheduled(call, **changes):
    """The launch, its pieces, and a function that runs another of its plain kernels."""
    spec, variant = validate(call), launch.forward_variant
    with pytest.MonkeyPatch.context() as patch:
        changes["overlap_launch"] = False
        patch.setattr(launch, "forward_variant", lambda *x: replace(variant(*x), **changes))
        if changes.get("owns_keys"):
            patch.setattr(launch, "_may_split", lambda *_: False)
        hopper = launch.Hopper(call, spec, {}, CARD)
    schedule = torch.full([hopper._integers], -7, dtype=torch.int32, device=DEVICE)

    def run(function, programs, out, lse, partials):
        kernel = replace(hopper.schedule, function=function, options=())
        kernel.bind(DEVICE, programs, *hopper._scalars)(
            Runtime(DEVICE).current_stream(), (*call.tensors, out, lse, schedule, partials)
        )

    listed = torch.full((MOST_PIECES, 8), NAN, device=DEVICE)
    for function in (hopper.schedule.function, list_pieces):
        run(function, 1, call.q, listed, listed if hopper.merge else None)
    return hopper, listed[~listed[:, 0].isnan()].int().tolist(), run


def attend_by_pieces(call):
    """Each piece's result comes from the oracle. Also returns the pieces."""
    spec, (hopper, pieces, run) = validate(call), scheduled(call)
    C = hopper.variant
    out, lse = call.q.new_full(spec.out_shape, NAN), torch.full(spec.lse_shape, NAN, device=DEVICE)
    partials = torch.full([hopper._floats], NAN, device=DEVICE) if hopper.merge else None

    clean = call._replace(k=without_nan(call.k), v=without_nan(call.v), return_lse=False)
    keys, parts = torch.arange(spec.max_keys, device=DEVICE) - (call.kv_starts is not None) * 5, {}
    for q_start, q_len, _, kv_head, q_tile, first, end, partial in pieces:
        if (first, end) not in parts:
            only = (keys >= first) & (keys < end)
            parts[first, end] = oracle.attention(*clean[:3], **clean.options, bias=only)
        row = torch.arange(q_tile * C.rows, min((q_tile + 1) * C.rows, q_len * C.group))
        token, head = q_start + row // C.group, kv_head * C.group + row % C.group
        own_out, own_lse = parts[first, end][0][token, head], parts[first, end][1][head, token]
        if partial < 0:
            assert lse[head, token].isnan().all(), "two pieces write one row"
            out[token, head], lse[head, token] = own_out.to(out.dtype), own_lse.float()
        else:
            rows = partials.view(-1, C.partial_size)
            assert rows[partial + row].isnan().all(), "two pieces write one row"
            state = torch.cat([own_out, own_lse[:, None], own_lse.isfinite()[:, None]], 1)
            rows[partial + row, : C.v.block + 2] = state.float()
    if hopper.merge:
        run(hopper.merge.function, 3, out, lse, partials)
    expected = oracle.attention(*clean[:3], **clean.options)
    assert_matches(out, expected[0])
    assert_lse_matches(lse, expected[1])
    return pieces


def call_of(lengths, **options):
    q, k, v, options = step(lengths, dims=(64, 64), **options)
    return AttentionCall(q, k, v, return_lse=True, **options)


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 16, 17, 45]), st.integers(0, 2200)), min_size=1, max_size=5
    ),
    st.sampled_from([{}, {"causal": True}, {"window": (600, 3), "start": 5}]),
    st.sampled_from([(4, 1), (6, 2)]),
)
def test_the_pieces_cover_every_row_and_key_once(lengths, options, heads):
    attend_by_pieces(call_of(lengths, heads=heads, margin=1, **options))


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300)), min_size=1, max_size=4),
    st.sampled_from([(None, None), (None, 0), (70, 3), (0, 0)]),
)
def test_pieces_that_own_keys_meet_each_query_that_sees_them_once(lengths, window):
    call = call_of(lengths, heads=(6, 2), layout="packed", margin=1, window=window)
    _, pieces, _ = scheduled(call, owns_keys=True, block_n=64)
    met = torch.zeros(len(lengths), 2, 320, 300)
    for _, _, b, kv_head, last_tile, first, end, steps in pieces:
        assert 0 < steps // 3 <= last_tile + 1
        met[b, kv_head, 64 * (last_tile + 1 - steps // 3) : 64 * (last_tile + 1), first:end] += 1
    left, right = (999 if side is None else side for side in window)
    for b, (queries, keys) in enumerate(lengths):
        ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
        assert (met[b, :, :queries, :keys][:, (-left <= ahead) & (ahead <= right)] == 1).all()
        assert not met[b, :, :, keys:].any()


def test_a_lone_long_sequence_is_split_to_fill_the_card():
    assert len(attend_by_pieces(call_of([(64, 128 * 60)], heads=(4, 1)))) == CARD.compute_units


def test_prompts_are_not_split_and_their_longest_pieces_come_first():
    pieces = attend_by_pieces(call_of([(640, 640)], heads=(4, 1), causal=True))
    ends = [end for *_, end, partial in pieces if partial < 0]
    assert ends == list(range(640, 0, -32))


@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_each_slot_of_q_stays_with_one_consumer(out_dtype):
    for dims in itertools.product((64, 128, 192, 256), repeat=2):
        q, k, v, options = step([(1, 1)], dims=dims)
        call = AttentionCall(q, k, v, out_dtype=out_dtype, **options)
        assert launch.Hopper(call, validate(call), {}, CARD).variant.q_stages in (2, 4)


@pytest.mark.parametrize(("dim", "says"), [(128, "instead"), (256, "up to 128")])
def test_a_plan_under_jvp_says_which_kernel_serves(monkeypatch, dim, says):
    monkeypatch.setattr("accel._platform.env.interpreting", lambda: False)
    tensors, notes = qkv(1, 512, 512, 8, 8, dim, dtype=torch.float16), []

    def plan(*duals):
        call = AttentionCall(*duals)
        notes.extend(flash.plan(call, validate(call), CARD).notes)
        return duals[0]

    torch.func.jvp(plan, tensors, tensors)
    assert any(note.startswith("the Hopper kernel") and says in note for note in notes), notes
