"""The parts of the vLLM backend that need no vLLM. The `vllm` lane runs the rest in an engine."""

import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accel
from accel._calls.prefixes import PAGES, check_prefixes
from accel.compat.vllm._prefixes import Prefixes
from accel.compat.vllm._rows import OWN_ROWS
from tests.support.caches import same_bits
from tests.support.harness import DEVICE, KERNELS, Harness, ints, python, randn

PAGE = 16


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2)], ids=str)
@pytest.mark.parametrize("rows", OWN_ROWS, ids=lambda rows: rows.format.name)
def test_codes_and_scales_share_the_cache(rows, order, backend):
    """`order` is that of pages, heads and slots in memory."""
    sizes, width = (3, 2, PAGE), rows.row_bytes(64, 32)
    assert width % 16 == 0
    raw = torch.zeros(*(sizes[axis] for axis in order), width, dtype=rows.format.dtype)
    cache = raw.to(DEVICE).permute(*(order.index(axis) for axis in range(3)), 3)
    caches = rows.views(cache, 64, 32, may_regroup=True)
    new = randn(3 * PAGE, 2, 64), randn(3 * PAGE, 2, 32)
    accel.append_kv(*caches, *new, slot_mapping=ints(range(3 * PAGE)), backend=backend)

    for found, x in zip(rows.views(cache.clone(), 64, 32, may_regroup=True), new, strict=True):
        pages = x.unflatten(0, (3, PAGE))
        assert same_bits(found, accel.quantize_kv(pages, rows.format.name, groups=rows.groups))
    layout = {"block_table": ints([[2, 0], [1, 0]]), "kv_lens": ints([27, 9])}
    Harness(backend).check(randn(2, 1, 4, 64), *caches, **layout)


def test_eight_regrouped_heads_start_on_cache_lines():
    cache = torch.zeros(3, PAGE, 8, 272, dtype=torch.int8).transpose(1, 2)
    for view in OWN_ROWS[0].views(cache, 128, 128, may_regroup=True):
        assert all(x % 128 == 0 for x in (view.data.storage_offset(), *view.data.stride()[:3]))


@pytest.mark.parametrize("rows", OWN_ROWS, ids=lambda rows: rows.format.name)
def test_a_head_can_be_sent_alone_unless_rows_are_regrouped(rows):
    cache = torch.zeros(1, PAGE, 2, rows.row_bytes(64, 64), dtype=rows.format.dtype).transpose(1, 2)
    caches = rows.views(cache, 64, 64, may_regroup=False)
    accel.append_kv(*caches, *torch.randn(2, PAGE, 2, 64), slot_mapping=torch.arange(PAGE))
    sent = rows.views(cache[:, 1:].clone(), 64, 64, may_regroup=False)
    for whole, head in zip(caches, sent, strict=True):
        assert torch.equal(whole.dequantize()[:, :, 1:], head.dequantize())


def test_a_head_that_int4_cannot_divide_is_refused():
    with pytest.raises(ValueError, match=r"--kv-cache-dtype: .* multiple of 32 for int4"):
        OWN_ROWS[1].row_bytes(80, 80)


class Scheduler:
    """Requests as vLLM's runner holds them. Those of one family begin with the same two pages."""

    def __init__(self):
        self.requests, self._pages = {}, itertools.count(10)

    def admit(self, index, family=None):
        """Without a family, a request has no hit, and takes three steps to read its prompt."""
        shared = [] if family is None else [2 * family, 2 * family + 1]
        pages = [*shared, *itertools.islice(self._pages, 5 - len(shared))]
        length, chunks = len(shared) * PAGE, 1 if shared else 3
        self.requests[index] = SimpleNamespace(pages=pages, length=length, chunks=chunks)

    def step(self, padding=0):
        batch = list(self.requests.values())
        is_new = torch.tensor([x.chunks > 0 for x in batch])
        for request in batch:
            request.length, request.chunks = request.length + 1, request.chunks - 1
        lens = torch.tensor([x.length for x in batch] + [0] * padding)
        starts = torch.arange(len(lens) + 1).clamp(max=len(batch))
        return SimpleNamespace(
            block_table_tensor=torch.tensor([x.pages for x in batch] + [[0] * 5] * padding),
            seq_lens=lens, seq_lens_cpu_upper_bound=lens, max_seq_len=int(lens.max()),
            query_start_loc=starts, query_start_loc_cpu=starts, is_prefilling=is_new,
            req_idx=torch.tensor(list(self.requests)).numpy(),
        )  # fmt: skip


_ADMISSION = st.tuples(st.integers(0, 3), st.none() | st.integers(0, 1))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.none() | _ADMISSION | st.sampled_from(["end", "rotate", "pad"]), max_size=25))
def test_prefixes_are_never_stale(events):
    scheduler, prefixes, padding = Scheduler(), Prefixes(5, PAGE, torch.device("cpu")), 0
    in_graph = prefixes.for_graph(5)
    for index in range(3):
        scheduler.admit(index, 0)
    for event in [None, None, *events]:
        requests, first = scheduler.requests, next(iter(scheduler.requests))
        if isinstance(event, tuple):
            scheduler.admit(*event)
        elif event == "end" and len(requests) > 2:
            del requests[first]
        elif event == "rotate":
            requests[first] = requests.pop(first)
        padding ^= event == "pad"
        step = scheduler.step(padding)
        found, table = prefixes.of(step), step.block_table_tensor
        replayed, beyond = in_graph.tensor_split([len(table)])
        assert not beyond.any()
        assert found is None or found.data_ptr() == replayed.data_ptr()
        check_prefixes(replayed, table)
        expected = accel.find_prefixes(table, step.seq_lens, PAGE)
        assert torch.equal(replayed[:, PAGES], expected[:, PAGES])


def test_nothing_is_searched_until_a_request_hits_the_prefix_cache():
    scheduler, prefixes = Scheduler(), Prefixes(4, PAGE, torch.device("cpu"))
    with mock.patch("accel.find_prefixes", wraps=accel.find_prefixes) as find:
        for index in (0, 1, 2, 0, 3, 1):
            scheduler.admit(index)
            assert prefixes.of(scheduler.step()) is None
        scheduler.admit(2, family=0)
        assert prefixes.of(scheduler.step()) is not None
        scheduler.admit(2)
        assert prefixes.of(scheduler.step()) is None
    assert find.call_count == 1


def test_requests_whose_prompts_ran_alone_do_not_inherit_prefixes():
    scheduler, prefixes = Scheduler(), Prefixes(2, PAGE, torch.device("cpu"))
    for index in range(2):
        scheduler.admit(index, 0)
    for _ in range(2):
        assert prefixes.of(scheduler.step())[:, PAGES].tolist() == [2, 2]
    successors = {}
    for index in range(2):
        scheduler.requests = {}
        scheduler.admit(index, family=index)
        for _ in range(2):
            assert prefixes.of(scheduler.step()) is None
        successors |= scheduler.requests
    scheduler.requests = successors
    assert prefixes.of(scheduler.step())[:, PAGES].tolist() == [0, 0]


def test_prefixes_keep_their_address_and_are_not_found_again_while_a_batch_decodes():
    scheduler, prefixes = Scheduler(), Prefixes(4, PAGE, torch.device("cpu"))
    for index in range(3):
        scheduler.admit(index, 0)
    with mock.patch("accel.find_prefixes", wraps=accel.find_prefixes) as find:
        assert len({prefixes.of(scheduler.step()).data_ptr() for _ in range(20)}) == 1
    assert find.call_count == 2


def test_registering_needs_no_vllm():
    python("""
        import sys
        sys.modules["vllm"] = None
        from accel.compat.vllm import register
        register()
    """)


@pytest.mark.parametrize("version", ["0.30.0", "0.350.0", "0.36.1"])
def test_another_release_is_named_only_when_the_backend_is_chosen(tmp_path, version):
    folder = tmp_path / "vllm/v1/attention/backends"
    folder.mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text(f"__version__ = {version!r}")
    (folder / "registry.py").write_text(
        "import enum\nclass Meta(enum.EnumMeta): pass\n"
        "class AttentionBackendEnum(enum.Enum, metaclass=Meta): OTHER = 1"
    )
    program = """
        from accel.compat.vllm import register
        from vllm.v1.attention.backends.registry import AttentionBackendEnum
        register()
        print(AttentionBackendEnum["OTHER"].value)
        AttentionBackendEnum["ACCEL"]
    """
    done = python(program, env={"PYTHONPATH": tmp_path}, check=False)
    assert done.stdout == "1\n"
    assert f"ValueError: the ACCEL backend needs vLLM 0.35, but this is {version}" in done.stderr
