"""What a quantised cache keeps over a long history: recent tokens, windows, growth and graphs."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accel
from tests.support.harness import DEVICE, assert_matches, ints, randn
from tests.support.tiny_models import (
    IGNORE_DEPRECATION,
    assert_same,
    generate,
    in_pieces,
    logits_of,
    padding,
    tiny,
    tokens,
)

transformers = pytest.importorskip("transformers")

from transformers import masking_utils  # noqa: E402

from accel.compat.transformers import QuantizedKVCache  # noqa: E402
from accel.compat.transformers._attention import attend  # noqa: E402
from benchmarks.accuracy.perplexity import bytes_held  # noqa: E402

pytestmark = IGNORE_DEPRECATION

SPARE = 16  # How many tokens `crop` takes back with no loss.


class History:
    """Gives one layer random keys and values, and checks each pass against dense attention."""

    def __init__(self, window, recent, capacity, has_holes):
        self.config = transformers.MistralConfig(
            num_hidden_layers=1, sliding_window=window, attn_implementation="accel"
        )
        self.cache = QuantizedKVCache(self.config, "int4", recent=recent, capacity=capacity)
        self.window, self.recent, self.has_holes = window, recent, has_holes
        self.kv, self.keep = randn(2, 2, 1, 0, 16), ints([[], []], torch.bool)
        self.exact_from = 0  # A crop cannot bring back older tokens unrounded.

    def add(self, count):
        start, sinks = self.keep.shape[1], randn(2)
        q, new = randn(2, 2, count, 16), randn(2, 2, 1, count, 16)
        keep = torch.rand(2, count) > 0.2 * self.has_holes
        keep[0, : max(3 - start, 0)] = not self.has_holes
        self.kv, self.keep = (
            torch.cat([self.kv, new], 3),
            torch.cat([self.keep, keep.to(DEVICE)], 1),
        )
        create = masking_utils.create_causal_mask
        if self.window is not None:
            create = masking_utils.create_sliding_window_causal_mask
        mask = create(self.config, q[:, 0], self.keep if self.has_holes else None, self.cache)
        found, _ = attend(None, q, *self.cache.update(*new, 0), mask, s_aux=sinks, softcap=3.0)

        positions = torch.arange(start + count, device=DEVICE)
        ages = positions[start:, None] - positions
        seen = (ages >= 0) & (ages < (self.window or len(positions))) & self.keep[:, None, None]
        is_exact = (ages < self.recent) & (positions >= self.exact_from)
        is_exact |= start == 0 or (self.window is not None and self.window <= self.recent)
        rounded = accel.quantize_kv(self.kv.flatten(0, 1), "int4").dequantize().view_as(self.kv)
        k, v = torch.cat([self.kv, rounded], 3)
        scores = 3 * torch.tanh(q @ k.mT / 4 / 3)
        scores = scores.masked_fill(~torch.cat([seen & is_exact, seen & ~is_exact], -1), -torch.inf)
        weights = torch.cat([scores, sinks[:, None, None].expand(2, 2, count, 1)], -1).softmax(-1)
        assert_matches(found, (weights[..., :-1] @ v).transpose(1, 2))
        self.exact_from = max(self.exact_from, len(positions) - self.recent - SPARE)

    def crop(self, count):
        self.cache.crop(-count)
        end = max(self.keep.shape[1] - count, 0)
        self.kv, self.keep = self.kv[:, :, :, :end], self.keep[:, :end]
        self.exact_from = min(self.exact_from, end)
        assert self.cache.get_seq_length() == end

    def swap(self):
        self.cache.reorder_cache(ints([1, 0], torch.int64))
        self.kv, self.keep = self.kv.flip(1), self.keep.flip(0)


def check_passes(window, recent, capacity, has_holes, passes):
    torch.manual_seed(0)
    history = History(window, recent, capacity, has_holes)
    for count, cropped, is_swapped in passes:
        history.add(count)
        history.crop(min(cropped, count - 1))
        if is_swapped:
            history.swap()
    history.add(1)


# On a GPU these compile about 50 kernels, which separate cases share out among the workers.
@pytest.mark.parametrize("window", [None, 5, 20])
@pytest.mark.parametrize("recent", [0, 1, 8])
@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(
    capacity=st.sampled_from([0, 7, 100, 600]),
    has_holes=st.booleans(),
    passes=st.lists(
        st.tuples(st.sampled_from([1, 2, 17, 63, 130]), st.integers(0, 30), st.booleans()),
        min_size=3,
        max_size=6,
    ),
)
def test_each_query_reads_its_recent_tokens_unrounded(window, recent, capacity, has_holes, passes):
    check_passes(window, recent, capacity, has_holes, passes)


@pytest.mark.parametrize(
    ("capacity", "has_holes", "passes"),
    [
        (0, True, [(130, 0, False), (1, 0, True), (130, 30, False), (17, 2, True)]),
        (100, False, [(63, 0, False), (63, 3, True), (1, 0, False), (130, 0, False)]),
    ],
)
def test_recent_tokens_stay_unrounded_as_a_ring_wraps(capacity, has_holes, passes):
    check_passes(20, 8, capacity, has_holes, passes)


def test_a_sliding_layer_takes_back_only_what_it_kept():
    history = History(window=17, recent=0, capacity=0, has_holes=False)
    history.add(200)
    with pytest.raises(ValueError, match=r"^tokens_to_remove: .* at most 64 tokens"):
        history.crop(65)
    history.crop(64)
    history.add(1)

    history.cache.activate_past_recording()
    for count in (100, 1, 100):
        history.add(count)
    history.crop(201)
    history.add(1)
    history.crop(1000)
    history.add(3)


@torch.no_grad()
def test_a_mask_over_forgotten_tokens_is_refused():
    model, own = tiny("mistral"), torch.ones(2, 1, 1, 201, dtype=torch.bool, device=DEVICE)
    cache = QuantizedKVCache(model.config)
    logits_of(model, tokens(200), None, cache)
    with pytest.raises(ValueError, match=r"^attention_mask: .* forgotten"):
        logits_of(model, tokens(1), own, cache)


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_windows_and_chunks_stay_right_after_their_rings_wrap(kind):
    model, ids, mask = tiny(kind), tokens(200), padding("holes", 200)
    cache = QuantizedKVCache(model.config, recent=200)
    found = in_pieces(model, ids, mask, cache, [70, 1, 8, 1, 1, 117, 1, 1])
    assert_same(found, logits_of(tiny(kind, "eager"), ids, mask), mask)
    assert cache.layers[0].keys.shape[1] == 80


@pytest.mark.parametrize(
    ("sliding", "format", "most"), [(0, "int4", 1 / 3), (5, "int8", 0.6), (5, "int4", 0.5)]
)
@pytest.mark.parametrize("prompt", [1, 4095])
def test_the_bytes_at_4096_tokens_against_bf16(sliding, format, most, prompt):
    kinds = ["sliding_attention"] * sliding + ["full_attention"]
    config = transformers.Gemma3TextConfig(
        num_hidden_layers=len(kinds), layer_types=kinds, sliding_window=128
    )
    cache, states = QuantizedKVCache(config, format), randn(1, 1, 4096, 64, dtype=torch.bfloat16)
    for piece in states.split([prompt, 4096 - prompt], 2):
        for layer in range(len(kinds)):
            cache.update(piece, piece, layer)
    assert bytes_held(cache) <= most * 2 * (4096 + sliding * 127) * 64 * 2


class Graphs(list):
    """A compiler that keeps each graph, with the inputs of its first call."""

    __hash__ = object.__hash__

    def __deepcopy__(self, _):  # transformers copies a CompileConfig's fields.
        return self

    def __call__(self, graph, inputs):
        self.append((graph, inputs))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def fixed_cache(model, capacity):
    return QuantizedKVCache(model.config, "int4", recent=3, capacity=capacity)


@pytest.mark.parametrize("kind", ["gemma2", "deepseek_v3"])
def test_generate_compiles_one_graph_and_keeps_it_after_reset(kind):
    torch.compiler.reset()
    model, graphs = copy.deepcopy(tiny(kind)), Graphs()
    config = transformers.CompileConfig(fullgraph=True, backend=graphs, mode=None)
    config._compile_all_devices = True
    cache = fixed_cache(model, 100)
    for length in (77, 9):  # The first generation wraps the sliding layer's ring.
        ids, mask = tokens(length), padding("holes", length)
        cache.reset()
        options = {"compile_config": config, "disable_compile": False}
        found = generate(model, ids, mask, past_key_values=cache, **options)
        assert torch.equal(found, generate(model, ids, mask, past_key_values=fixed_cache(model, 0)))
        assert cache.get_seq_length() == length + 5
    assert len(graphs) == 1


@torch.no_grad()
def test_a_step_replays_without_python_until_the_cache_is_full():
    """Calling the graph on its first inputs does what a CUDA graph's replay does."""
    torch.compiler.reset()
    model, ids, graphs = tiny("gemma2"), tokens(84), Graphs()
    expected = in_pieces(model, ids, None, fixed_cache(model, 0), [78] + [1] * 6)
    cache, token = fixed_cache(model, 84), ids[:, 78:79].clone()
    step = torch.compile(
        lambda: logits_of(model, token, None, cache), fullgraph=True, backend=graphs
    )
    logits_of(model, ids[:, :78], None, cache)
    found = [step()]
    for position in range(79, 83):
        token.copy_(ids[:, [position]])
        found.append(step() if position < 81 else graphs[0][0](*graphs[0][1])[0])
    found.append(logits_of(model, ids[:, 83:], None, cache))
    assert_same(torch.cat(found, 1), expected[:, 78:])
    assert len(graphs) == 1
    if DEVICE.type == "cpu":  # A failed assertion on a GPU would spoil the later tests.
        with pytest.raises(RuntimeError, match="more tokens than `capacity`"):
            step()
        assert cache.get_seq_length() == 84


@pytest.mark.graphs
@torch.no_grad()
def test_a_step_is_captured_in_a_cuda_graph():
    model, ids = tiny("gemma2"), tokens(84)
    expected = in_pieces(model, ids, None, fixed_cache(model, 0), [77] + [1] * 7)
    cache, token, graph = fixed_cache(model, 84), ids[:, :1].clone(), torch.cuda.CUDAGraph()
    in_pieces(model, ids[:, :78], None, cache, [77, 1])
    with torch.cuda.graph(graph):
        logits = logits_of(model, token, None, cache)
    for position in range(78, 84):
        token.copy_(ids[:, [position]])
        graph.replay()
        assert_same(logits, expected[:, [position]])
