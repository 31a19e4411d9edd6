"""The transformers front's masks and padding, against eager attention."""

import functools

import pytest
import torch

import accel
from accel.op_builder.attention.op import attend_view
from tests.support import oracle
from tests.support.harness import DEVICE, assert_matches, ints, randn
from tests.support.tiny_models import (
    IGNORE_DEPRECATION,
    PADDINGS,
    PIECES,
    WINDOW,
    assert_same,
    in_pieces,
    logits_of,
    new_cache,
    padding,
    tiny,
    tokens,
)

transformers = pytest.importorskip("transformers")

from transformers import masking_utils  # noqa: E402

pytestmark = IGNORE_DEPRECATION

attend = transformers.AttentionInterface()["accel"]
make_mask = transformers.AttentionMaskInterface()["accel"]


@pytest.fixture
def calls(monkeypatch):
    """The key count and options of each call that the front makes to accel's attention."""
    seen, real, real_view = [], accel.attention, attend_view

    def attention(q, k, v, **options):
        seen.append({"keys": k.shape[-3], **options})
        return real(q, k, v, **options)

    def attend(q, k, v, options, view):
        seen.append({"keys": k.shape[2], **options})
        return real_view(q, k, v, options, view)

    monkeypatch.setattr(accel, "attention", attention)
    monkeypatch.setattr("accel.compat.transformers._attention.attend_view", attend)
    return seen


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("kind", "pads"),
    [(kind, pads) for kind in ("llama", "mistral") for pads in PADDINGS]
    # In order: a soft cap and a scale; a window given only by the mask; sinks; chunks.
    + [(kind, "left") for kind in ("gemma2", "qwen2_moe", "gpt_oss", "llama4_text")],
)
def test_decoders_match_eager(kind, pads, cache, calls):
    ids, mask = tokens(13), padding(pads, 13)
    found, expected = (
        in_pieces(model, ids, mask, new_cache(cache, model))
        for model in (tiny(kind), tiny(kind, "eager"))
    )
    assert_same(found, expected, mask)
    assert len(calls) == 2 * len(PIECES)


@pytest.mark.parametrize("pads", PADDINGS)
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_encoders_match_eager(kind, pads, calls):
    ids, mask = tokens(8), padding(pads)
    with torch.no_grad():
        found, expected = (tiny(kind, name)(ids, mask).logits for name in ("accel", "eager"))
    assert_same(found, expected, mask)
    assert len(calls) == 2


@pytest.mark.parametrize("cache", [None, "dynamic", "static"])
@pytest.mark.parametrize("pads", ["absent", "ones"])
def test_a_plain_prompt_stays_plain(pads, cache, calls):
    model = tiny("mistral")  # Mistral's window hides no key of a 4-token prompt.
    mask = padding(pads)
    cache = cache and new_cache(cache, model)
    logits_of(model, tokens(4), mask if mask is None else mask[:, :4], cache)
    assert calls == [{"keys": 4, "causal": True, "scale": 32**-0.5}] * 2


@pytest.mark.cpu_only
def test_a_mask_of_ones_on_the_host_leaves_a_decode_step_plain(calls):
    model = tiny("llama")
    in_pieces(model, tokens(8), padding("ones"), new_cache("dynamic", model), [7, 1])
    assert calls[-1] == {"keys": 8, "causal": True, "scale": 32**-0.5}


def test_a_mask_of_ones_for_other_keys_is_refused():
    mask = make_mask(
        batch_size=1, q_length=1, kv_length=5, attention_mask=ints([[1] * 5]).bool(),
        mask_function=masking_utils.bidirectional_mask_function, device=DEVICE,
    )  # fmt: skip
    with pytest.raises(ValueError, match="made for 1 queries and 5 keys"):
        attend(None, randn(1, 2, 1, 8), *randn(2, 1, 2, 9, 8), mask)


def test_a_decode_steps_mask_is_not_read_under_vmap():
    def starts(keep):
        sizes = {"batch_size": 1, "q_length": 1, "kv_length": 3, "q_offset": 2}
        return make_mask(**sizes, attention_mask=keep[None], device=DEVICE).options["kv_starts"]

    assert torch.vmap(starts)(ints([[1, 1, 1], [0, 1, 1]]).bool()).tolist() == [[0], [1]]


@pytest.mark.parametrize("pads", ["left", "right"])
def test_a_prompt_padded_on_one_side_needs_no_dense_mask(pads, calls):
    logits_of(tiny("mistral"), tokens(8), padding(pads))
    assert [("bias" in call, call["window"]) for call in calls] == [(False, (WINDOW - 1, 0))] * 2


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_packed_sequences_do_not_see_each_other(kind, use_cache, calls):
    ids, lengths = tokens(12, batch=1), [7, 2, 3]
    positions = torch.cat([torch.arange(n) for n in lengths])[None].to(DEVICE)
    expected = torch.cat([logits_of(tiny(kind, "eager"), x) for x in ids.split(lengths, 1)], 1)
    run = functools.partial(logits_of, tiny(kind), ids, position_ids=positions, use_cache=use_cache)
    offsets = ints([0, 7, 9, 12])
    found = run(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, max_length_q=7, max_length_k=7)
    assert_same(found, expected)
    assert all(call["max_seqlen_k"] == 7 for call in calls)
    assert_same(run(), expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("overlay", ["or_mask_function", "and_mask_function", "block_sequence_ids"])
def test_an_overlay_on_the_causal_mask_is_kept(overlay, cache):
    ids, mask = tokens(8), padding("left")
    patterns = {
        "or_mask_function": lambda b, h, i, j: j == i + 1,
        "and_mask_function": lambda b, h, i, j: (i - j) % 2 == 0,
        "block_sequence_ids": ints([[-1, -1, -1, -1, 0, 0, 0, -1]] * 2),
    }

    @torch.no_grad()
    def run(model):
        past, embeddings = new_cache(cache, model), randn(2, 8, 0)
        made = masking_utils.create_causal_mask(
            model.config, embeddings, mask, past, **{overlay: patterns[overlay]}
        )
        return logits_of(model, ids, made, past)

    assert_same(run(tiny("llama")), run(tiny("llama", "eager")), mask)


@pytest.mark.parametrize("is_additive", [False, True])
def test_a_callers_own_mask_replaces_the_causal_one(is_additive):
    ids, keep = tokens(8), (randn(2, 1, 8, 8) > 0) | torch.eye(8, dtype=torch.bool, device=DEVICE)
    additive = torch.where(keep, 0.0, torch.finfo(torch.float32).min)
    found = logits_of(tiny("mistral"), ids, additive if is_additive else keep)
    assert_same(found, logits_of(tiny("mistral", "eager"), ids, additive))


def test_a_model_that_asks_for_a_real_mask_gets_eager_attentions():
    def make(name):
        config = tiny("llama", name).config
        return masking_utils.create_causal_mask(
            config, randn(2, 8, 0), padding("left"), None, allow_is_causal_skip=False
        )

    assert torch.equal(make("accel"), make("eager"))


def test_a_decoder_can_be_made_bidirectional():
    ids, mask = tokens(8), padding("right")
    found, expected = (
        logits_of(tiny("llama", name), ids, mask, is_causal=False) for name in ("accel", "eager")
    )
    assert_same(found, expected)


@pytest.mark.parametrize(
    ("queries", "given", "meaning"),
    [
        (3, {}, {"causal": True, "align": "top_left"}),
        (1, {}, {}),
        (3, {"is_causal": False}, {}),
        (1, {"sliding_window": 2}, {"window": (1, 0)}),
        (7, {"sliding_window": 2, "is_causal": False}, {"window": (1, 1)}),
    ],
)
def test_no_mask_means_what_it_does_to_transformers(queries, given, meaning):
    module, (q, k, v) = torch.nn.Module(), (randn(2, n, 2, 32) for n in (queries, 7, 7))
    module.is_causal = True
    out, _ = attend(module, *(x.transpose(1, 2) for x in (q, k, v)), None, **given)
    assert_matches(out, oracle.attention(q, k, v, **meaning)[0])


def test_bad_masks_and_offsets_are_refused_by_name():
    model, ids, offsets = tiny("llama"), tokens(8), ints([0, 3, 8])
    with pytest.raises(TypeError, match=r"^attention_mask: .*int64"):
        logits_of(model, ids, torch.ones(2, 1, 8, 8, dtype=torch.int64, device=DEVICE))
    stale = masking_utils.create_causal_mask(model.config, randn(2, 5, 0), None, None)
    with pytest.raises(ValueError, match=r"^attention_mask: made for 5 queries"):
        logits_of(model, ids, stale)
    with pytest.raises(ValueError, match=r"^cu_seq_lens_q, cu_seq_lens_k: "):
        logits_of(model, ids[:1], cu_seq_lens_q=offsets)
    with pytest.raises(ValueError, match=r"^cu_seq_lens_q: .*one row"):
        logits_of(model, ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


def test_a_mask_follows_its_layer_to_another_device():
    config = tiny("llama").config
    mask = masking_utils.create_causal_mask(config, randn(2, 8, 0), padding("holes"), None)
    moved = mask.to("meta", non_blocking=True).options
    assert (moved["bias"].is_meta, moved["kv_starts"].is_meta, moved["causal"]) == (True,) * 3


def test_a_model_with_attention_of_its_own_is_refused():
    with pytest.raises((ValueError, TypeError), match="computes with its attention mask"):
        logits_of(tiny("bloom"), tokens(4))


def test_a_mask_made_for_one_query_serves_them_all():
    keep, (q, k, v) = ints([[1, 1, 0, 1]] * 2).bool(), randn(3, 2, 2, 4, 16)
    mask = transformers.AttentionMaskInterface()["accel"](
        batch_size=2, q_length=1, kv_length=4, attention_mask=keep, device=DEVICE,
        mask_function=masking_utils.bidirectional_mask_function, allow_is_bidirectional_skip=True,
    )  # fmt: skip
    out, _ = transformers.AttentionInterface()["accel"](None, q, k, v, mask)
    exact = oracle.attention(*(x.transpose(1, 2) for x in (q, k, v)), bias=keep[:, None, None])[0]
    assert_matches(out, exact)


@pytest.mark.parametrize("pads", ["absent", "left", "right", "holes"])
@pytest.mark.parametrize("batches", [(1, 3, 3), (3, 1, 1), (3, 3, 1), (3, 3, 3)])
def test_a_batch_of_one_is_broadcast(batches, pads):
    leaves = [randn(batch, 2, 8, 16).requires_grad_() for batch in batches]
    keep = None if pads == "absent" else padding(pads)[:1].bool()
    mask = make_mask(
        batch_size=1, q_length=8, kv_length=8, attention_mask=keep, device=DEVICE,
        mask_function=masking_utils.bidirectional_mask_function, allow_is_bidirectional_skip=True,
    )  # fmt: skip
    out = attend(None, *leaves, mask)[0]
    whole = (x.expand(3, -1, -1, -1).transpose(1, 2) for x in leaves)
    exact = oracle.attention(*whole, bias=keep)[0]
    assert_matches(out.detach(), exact.detach())
    found, expected = (torch.autograd.grad(x.square().sum(), leaves) for x in (out, exact))
    for a, b in zip(found, expected, strict=True):
        assert_matches(a, b)
