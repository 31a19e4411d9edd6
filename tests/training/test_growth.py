"""Derivatives take work in proportion to the forward pass's, and memory linear in the length."""

import weakref
from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import accel
from tests.support.harness import ints, limit_tiles, qkv

pytestmark = pytest.mark.filterwarnings("ignore::accel.FallbackWarning")

_INDEX_ADD = torch.ops.aten.index_add_.default  # It writes only as much as its source holds.


class Meter(TorchDispatchMode):
    """Counts the elements that ops write, and the most bytes that their results hold at once."""

    def __init__(self):
        super().__init__()
        self.written, self.peak, self._held = 0, 0, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for x in [] if op.is_view else tree_leaves(result):
            if isinstance(x, torch.Tensor) and not x._is_zerotensor():
                self.written += (args[3] if op is _INDEX_ADD else x).numel()
                if id(storage := x.untyped_storage()) not in self._held:
                    self._held[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self._held.pop, id(storage))
        self.peak = max(self.peak, sum(self._held.values()))
        return result


def gradient(attend, leaves):
    torch.autograd.grad(attend(*leaves).sum(), leaves)


def functional_gradient(attend, leaves):
    torch.func.grad(lambda *x: attend(*x).sum(), (0, 1, 2))(*leaves)


def penalty(attend, leaves):
    first = torch.autograd.grad(attend(*leaves).square().sum(), leaves, create_graph=True)
    torch.autograd.grad([x.square().sum() for x in first], leaves)


def loss_on_a_tangent(attend, leaves):
    torch.autograd.grad(torch.func.jvp(attend, leaves, leaves)[1].square().sum(), leaves)


def hessian_vector_product(attend, leaves):
    torch.func.jvp(torch.func.grad(lambda *x: attend(*x).square().sum()), leaves, leaves)


def measured(derivative, tensors, **options):
    leaves = tuple(x.requires_grad_() for x in tensors)
    with Meter() as meter:
        derivative(lambda *x: accel.attention(*x, causal=True, **options), leaves)
    return meter


def packed(count):
    offsets = ints(range(0, 8 * count + 1, 8))
    tensors = [x[0] for x in qkv(1, 8 * count, 8 * count)]
    return tensors, {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}


def ragged(count):
    return qkv(count, 8, 8), {"kv_lens": ints([8, 7] * (count // 2))}


def paged(count):
    tensors, options = ragged(count)
    return tensors, options | {"block_table": ints(range(count))[:, None]}


def windowed(count):
    return qkv(1, 32 * count, 32 * count), {"window": (3, 0)}


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("layout", "derivative"),
    [
        *product([packed, ragged, paged, windowed], [gradient, penalty]),
        (packed, functional_gradient),
    ],
)
def test_ten_times_the_work_costs_ten_times_as_much(layout, derivative, monkeypatch):
    limit_tiles(monkeypatch, 1 << 24, fewest_queries=32)
    small, large = (measured(derivative, x, **options) for x, options in map(layout, (2, 20)))
    assert large.written < 12 * small.written
    assert large.peak < 12 * small.peak


@pytest.mark.parametrize(
    "derivative", [gradient, penalty, loss_on_a_tangent, hessian_vector_product]
)
def test_no_derivative_holds_all_the_scores(derivative, monkeypatch):
    limit_tiles(monkeypatch, 1 << 16, fewest_queries=1024)
    meter = measured(derivative, qkv(1, 1024, 1024, 1, 1, 4), softcap=9.0)
    assert 0 < meter.peak < 1024 * 1024 * 4


@pytest.mark.cpu_only
def test_compiled_training_saves_only_its_inputs():
    leaves, saved = [x.requires_grad_() for x in qkv(1, 200, 200)], []
    attend = torch.compile(accel.attention, backend="aot_eager", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        attend(*leaves, softcap=9.0)
    assert sum(x.numel() for x in saved) == sum(x.numel() for x in leaves)


@pytest.mark.gpu
def test_a_gradient_penalty_at_16k_tokens_fits_in_2_gb():
    tensors = qkv(1, 16384, 16384, 16, 16, 64, dtype=torch.bfloat16)
    runtime = torch.get_device_module(tensors[0].device.type)
    runtime.reset_peak_memory_stats()
    others = runtime.memory_allocated() - sum(x.nbytes for x in tensors)
    penalty(accel.attention, [x.requires_grad_() for x in tensors])
    assert runtime.max_memory_allocated() - others < 2e9
