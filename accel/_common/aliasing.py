"""Keeps a compiled write in the right place when several inputs of the graph view one tensor.

If a graph writes to one of several inputs whose memory interleaves, torch replaces them with their
base, and cuts the views again at the storage offsets that it first saw. It does not guard on those
offsets, so a later call with other views of the base would write where the first call did.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .torch_state import shares_storage


def guard_offsets(written: Sequence[Tensor]) -> None:
    """Under `torch.compile`, makes such inputs at other offsets compile a graph of their own."""
    if torch.compiler.is_dynamo_compiling():
        for tensor in written:
            _guard(tensor)


def _guard(tensor: Tensor) -> None:
    from torch._dynamo.comptime import comptime

    comptime(_when_traced)


def _when_traced(context: Any) -> None:
    # A graph gains each input at its first use, so all are known only when tracing ends.
    written = context.get_local("tensor").as_fake()
    graph = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    graph.add_graph_finalizer(lambda module: _guard_views(module, written))


def _guard_views(module: torch.fx.GraphModule, written: Tensor) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource

    seen = module.meta.setdefault("accel_guarded_storages", [])
    if any(shares_storage(written, x) for x in seen):
        return
    seen.append(written)
    inputs = [node.meta["grapharg"] for node in module.graph.find_nodes(op="placeholder")]
    tensors = [x for x in inputs if x.fake_tensor is not None]
    views = [x for x in tensors if shares_storage(x.fake_tensor, written)]
    if len(torch._C._dynamo.guards.compute_overlapping_tensors([x.example for x in views])) < 2:
        return
    # A symbolic offset is an input of the graph, and needs no guard.
    fixed = [x for x in views if isinstance(x.fake_tensor.storage_offset(), int)]
    for view in fixed:
        offset = TensorPropertySource(view.source, TensorProperty.STORAGE_OFFSET)
        install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
    # The compiler's caches ignore offsets too, but their key includes the graph's code.
    offsets = tuple(x.example.storage_offset() for x in fixed)
    with module.graph.inserting_before(module.graph.output_node()):
        module.graph.call_function(operator.pos, (hash(offsets),))
    module.recompile()
