"""What only a real GPU can show."""

import pytest
import torch

import accel
from accel._quant.formats import FORMATS
from accel._samples.caches import CACHES
from accel._samples.workload import Workload
from tests.support import oracle
from tests.support.harness import DEVICE, Harness, assert_matches, ints, python, qkv, randn

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16
runtime = torch.get_device_module(DEVICE.type)


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call()


def test_triton_is_the_default():
    assert accel.explain(*qkv()).backend == "triton"


def test_page_offsets_beyond_32_bits(triton):
    pool = torch.empty(131073, 16, 8, 128, dtype=torch.float16, device=DEVICE)
    pool[0] = pool[-1] = randn(16, 8, 128)
    q = randn(2, 1, 8, 128, dtype=torch.float16)[:1].expand(2, -1, -1, -1)
    out = triton(q, pool, pool, block_table=ints([[0], [131072]]))
    assert torch.equal(out[0], out[1])
    assert_matches(out[:1], oracle.attention(q[:1], pool[:1], pool[:1])[0])


def test_strides_beyond_32_bits(triton):
    q, k, _ = qkv(keys=20, dtype=torch.float16)
    far = torch.empty(2, 1 << 31, dtype=torch.float16, device=DEVICE)[:, :640].view(k.shape)
    triton.check(q, far.copy_(k), far)


@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (2048, 32), (70001, 2)])
@pytest.mark.parametrize("num_splits", [None, 2])
def test_more_programs_than_a_second_grid_axis_holds(triton, batch, heads, num_splits):
    q, k, v = qkv(batch, keys=1, heads=heads, kv_heads=heads, dtype=BF16)
    k, v = (x.expand(-1, 200, -1, -1) for x in (k, v))
    lens = torch.ones(batch, dtype=torch.int32, device=DEVICE)
    out, lse = triton(q, k, v, kv_lens=lens, num_splits=num_splits, return_lse=True)
    assert torch.equal(out, v[:, :1])
    assert torch.equal(accel.merge([out, out], [lse, lse])[0], out)


@pytest.mark.parametrize("page_size", [0, 16])
def test_merging_within_a_launch_is_repeatable_under_load(page_size):
    lens = (30000, 0, *torch.randint(1, 900, (30,)).tolist())
    call = Workload(lens, 8, 2, page_size=page_size).call(DEVICE)
    Harness("triton").check(*call[:3], **call.options)
    # Alternating, so that a stale partial result would differ from the right one.
    queries = [call.q, -call.q]
    expected = [accel.attention(q, call.k, call.v, **call.options) for q in queries]
    outs = [accel.attention(q, call.k, call.v, **call.options) for q in queries * 300]
    assert torch.equal(torch.stack(outs), torch.stack(expected * 300))


def test_a_chain_of_calls_sees_each_result():
    q, k, v = qkv(batch=1, keys=3000, dim=128, dtype=BF16)

    def chain(pause):
        x = q
        for _ in range(30):
            x = accel.attention(x, k, v, scale=4.0)
            pause()
        return x

    assert torch.equal(chain(lambda: None), chain(runtime.synchronize))


def test_two_streams_at_once():
    calls = [Workload((20000,), 8, 2).call(DEVICE) for _ in range(2)]
    expected = [accel.attention(*p[:3]) for p in calls]
    streams, outs = [runtime.Stream(), runtime.Stream()], []
    runtime.synchronize()
    for _ in range(100):
        for stream, p in zip(streams, calls, strict=True):
            with runtime.stream(stream):
                outs.append(accel.attention(p.q.clone(), p.k, p.v))
    runtime.synchronize()
    assert torch.equal(torch.stack(outs), torch.stack(expected * 100))


@pytest.mark.graphs
def test_replay_with_changed_lengths(each):
    q, k, v = qkv(keys=1024, dtype=BF16)
    lens = ints([16, 16])
    each(q, k, v, kv_lens=lens)
    graph, out = capture(lambda: each(q, k, v, kv_lens=lens))
    for now in ([1024, 3], [0, 700]):
        lens.copy_(ints(now))
        graph.replay()
        assert_matches(out, oracle.attention(q, k, v, kv_lens=lens)[0])


@pytest.mark.graphs
def test_a_graph_captured_at_one_key_is_the_eager_launch_at_any_length():
    q, k, v = qkv(batch=1, keys=100_000, dim=128, dtype=BF16)
    lens = ints([1])
    graph, out = capture(lambda: accel.attention(q, k, v, kv_lens=lens))
    lens.fill_(100_000)
    graph.replay()
    # Other splits would round otherwise.
    assert torch.equal(out, accel.attention(q, k, v, kv_lens=lens))
    assert not torch.equal(out, accel.attention(q, k, v, kv_lens=lens, num_splits=1))


@pytest.mark.graphs
def test_graphs_replayed_at_once():
    calls = [Workload((20000,), 8, 2).call(DEVICE) for _ in range(2)]
    expected = [accel.attention(*p[:3]) for p in calls]
    captured = [capture(lambda p=p: [accel.attention(*p[:3]) for _ in range(20)]) for p in calls]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for _ in range(20):
        for stream, (graph, _) in zip(streams, captured, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for (_, outs), right in zip(captured, expected, strict=True):
        assert all(torch.equal(out, right) for out in outs)


@pytest.mark.graphs
def test_the_very_first_call_can_be_captured_and_fork_is_safe_before_it():
    python("""
        import os, torch, accel
        accel.get_accelerator()
        if (child := os.fork()) == 0:
            os._exit(int(torch.ones(1, device="cuda").item() != 1))
        assert os.waitpid(child, 0)[1] == 0

        q, k = torch.randn(1, 1, 4, 64).half().cuda(), torch.randn(1, 999, 2, 64).half().cuda()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = accel.attention(q, k, k, backend="triton")
        graph.replay()
        graph.replay()
        assert torch.equal(out, accel.attention(q, k, k))
    """)


@pytest.mark.graphs
def test_no_backend_syncs(each):
    q, k, v = qkv(keys=64, dtype=BF16)
    options = {"kv_lens": ints([5, 64]), "block_table": ints([[1], [0]]), "causal": True}
    packed = {"cu_seqlens_q": ints([0, 1, 2]), "cu_seqlens_k": ints([0, 9, 128])}
    torch.cuda.set_sync_debug_mode("error")
    try:
        outs = each(q, k, v, **options), each(*(x.flatten(0, 1) for x in (q, k, v)), **packed)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches(outs[0], oracle.attention(q, k, v, **options)[0])


@pytest.mark.graphs
def test_compiled_into_cuda_graphs():
    q, k, v = qkv(keys=2000, dtype=BF16)
    step = torch.compile(
        lambda q, lens: accel.attention(q * 2, k, v, kv_lens=lens), mode="reduce-overhead"
    )
    for length in (5, 2000, 700, 1):
        lens = ints([length, 1500])
        assert_matches(step(q, lens), oracle.attention(q * 2, k, v, kv_lens=lens)[0])


def test_cpu_tensors_on_a_gpu_host():
    q, k, v = (x.cpu() for x in qkv())
    assert_matches(accel.attention(q, k, v), oracle.attention(q, k, v)[0])


@pytest.mark.two_gpus
def test_tensors_on_another_gpu():
    q, k, v = (x.to(torch.device(DEVICE.type, 1)) for x in qkv(keys=900))
    assert_matches(accel.attention(q, k, v), oracle.attention(q, k, v)[0])
    assert runtime.current_device() == 0


def test_without_a_c_compiler_it_warns_once_and_falls_back(tmp_path):
    code = """
        import torch, accel
        x = torch.ones(1, 2, 1, 16, device=accel.get_accelerator().device())
        for keys in (x, x[:, :1]):
            assert torch.allclose(accel.attention(x, keys, keys), x)
    """
    bare = {"PATH": tmp_path, "CC": None, "TRITON_CACHE_DIR": tmp_path}
    warnings = python(code, env=bare).stderr
    assert warnings.count("FallbackWarning: ") == 1
    assert "Triton needs a C compiler" in warnings


@pytest.mark.graphs
@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("format", [BF16, "int4"])
def test_a_captured_serving_step_appends_and_attends(backend, format):
    caches = [accel.empty_kv((4, 2, 2, 64), format, device=DEVICE) for _ in "kv"]
    (q, k, v), lens = qkv(keys=1, dim=64, dtype=BF16), ints([0, 0])
    table, history = ints([[3, 0], [1, 2]]), []

    def step():
        accel.append_kv(*caches, k, v, lens, block_table=table, backend=backend)
        return accel.attention(q, *caches, kv_lens=lens + 1, block_table=table)

    step()
    graph, out = capture(step)
    for length in range(6):  # The last two find the cache full.
        lens.fill_(length)
        history.append([x.normal_().clone() for x in (k, v)])
        graph.replay()
        seen = [torch.cat(xs, 1) for xs in zip(*history[:4], strict=True)]
        seen = seen if format == BF16 else [accel.quantize_kv(x, format) for x in seen]
        assert_matches(out, oracle.attention(q, *seen)[0])


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_quantised_pages_beyond_32_bits(format):
    pool = accel.empty_kv((524289, 16, 8, 128), format, device=DEVICE)
    q, k, _ = qkv(batch=1, keys=16, heads=8, kv_heads=8, dim=128, dtype=BF16)
    accel.append_kv(pool, None, k, None, 0, block_table=ints([[524288]]))
    out, same = (
        accel.attention(q, pool, pool, block_table=ints([[524288]])),
        accel.quantize_kv(k, format),
    )
    assert_matches(out, oracle.attention(q, same, same)[0])


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(("queries", "page_size"), [(1, 0), (1, 16), (16, 16)])
def test_each_format_at_a_serving_size(triton, cache, queries, page_size):
    workload = Workload((20000, 0, 777, 4096), queries=queries, page_size=page_size, cache=cache)
    call = workload.call(DEVICE)
    triton.check(*call[:3], **call.options)


@pytest.mark.parametrize("format", [None, *FORMATS])
def test_a_million_keys_do_not_drift(triton, format):
    """Sixteen splits are what eight KV heads get from one program on each of an H100's SMs."""
    q = randn(1, 1, 4, 128, dtype=BF16)
    k, v = torch.randn(2, 1, 1 << 20, 1, 128, dtype=BF16, device=DEVICE)
    k, v = (accel.quantize_kv(x, format) if format else x for x in (k, v))
    out = triton(q, k, v, num_splits=16, out_dtype=torch.float32)
    keys, values = ((x.dequantize() if format else x)[0, :, 0] for x in (k, v))
    expected = (q[0, 0].double() @ keys.double().T / 128**0.5).softmax(1) @ values.double()
    assert (out[0, 0] - expected).norm() / expected.norm() < (2e-3 if format else 3e-3)
