"""jit functions inside torch.compile, torch.export and PyTorch's other tracers."""

import collections
import io

import fusemm
import pytest
import torch
import torch.nn.functional as F
from fusemm import InvalidArgument, Unsupported
from harness import needs_gpu
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def dense(x, w, bias):
    h = F.gelu(F.linear(x, w, bias))
    return h, h.logsumexp(-1)


def inputs(rows, device="cpu"):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, 8), (12, 8), (12,))]


def with_gradients(fn, args):
    results = fn(*args)
    return results, torch.autograd.grad(sum(result.square().sum() for result in results), args)


def test_one_graph_serves_every_number_of_rows_with_gradients(target):
    fused, counter = target.jit(dense), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *args: fused(*args), fullgraph=True, backend=counter)
    for rows in (5, 8, 33, 2):
        args = inputs(rows, target.device)
        torch._dynamo.mark_dynamic(args[0], 0)
        torch.testing.assert_close(
            with_gradients(compiled, args), with_gradients(dense, args), rtol=1e-4, atol=1e-4
        )
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("fn", "graphs"),
    [
        (lambda x, r, w: (x @ w + r).flatten(0, 1) / x.shape[1], 1),
        (lambda x, r, w: torch.cat((x @ w, r), 1)[:, 1:], 1),
        (lambda x, r, w: (x @ w)[:, ::2], 3),
        (lambda x, r, w: (x @ w)[:, :7], 3),
    ],
)
def test_result_sizes_follow_the_arguments_or_else_compile_again(fn, graphs):
    fused, counter = fusemm.jit(fn), CompileCounterWithBackend("eager")
    compiled = torch.compile(lambda *args: fused(*args).shape, fullgraph=True, dynamic=True, backend=counter)
    for batch, rows in ((3, 9), (2, 6), (7, 11)):
        args = torch.randn(batch, rows, 4), torch.randn(batch, rows, 5), torch.randn(4, 5)
        assert compiled(*args) == fn(*args).shape
    assert counter.frame_count == graphs


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8, 8))
        self.parsed = fusemm.parse("relu(x @ w) * scale")

    @fusemm.jit
    def project(self, x, w, activation, shape, scale=1.0):
        return activation(scale * x @ w).reshape(shape)

    def forward(self, x):
        x = self.project(x, self.weight, torch.tanh, (-1, 8), scale=0.5)
        x = self.parsed(x=x, w=self.weight, scale=0.25)
        x = fusemm.addmm(x, x, self.weight, alpha=2.0, precision="strict")
        return fusemm.softmax(fusemm.matmul(x, self.weight, out_dtype=torch.float64))


def test_every_way_to_call_compiles_without_a_graph_break():
    layer, x = Layer(), torch.randn(3, 8)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


Pair = collections.namedtuple("Pair", "left right")


def test_named_tuples_compile_without_a_graph_break():
    fused, x = fusemm.jit(lambda pair: Pair(pair.left @ pair.right, pair.left * 2)), torch.randn(3, 3)
    compiled = torch.compile(lambda x: fused(Pair(x, x)).left, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), x @ x)


class OnlyForward(torch.nn.Module):
    forward = fusemm.jit(lambda self, x: x @ x)


@pytest.mark.parametrize("fused", [fusemm.jit(lambda x: x @ x), OnlyForward()])
def test_a_function_is_compiled_by_itself(fused):
    x, counter = torch.randn(3, 3), CompileCounterWithBackend("aot_eager")
    torch.testing.assert_close(torch.compile(fused, fullgraph=True, backend=counter)(x), x @ x)
    assert "_node" in counter.graphs[0].code


def test_out_and_autocast_inside_a_graph():
    fused = fusemm.jit(F.linear)

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def write(x, w, out):
        with torch.autocast("cpu", torch.bfloat16):
            fused(x, w, out=out)

    for rows in (3, 5):
        x, w, out = torch.ones(rows, 4), torch.ones(2, 4), torch.zeros(rows, 2, dtype=torch.bfloat16)
        write(x, w, out)
        assert torch.equal(out, torch.full_like(out, 4))


def test_an_exported_program_holds_its_text_and_keeps_gradients():
    layer, x, file = Layer(), torch.randn(3, 8), io.BytesIO()
    with torch.no_grad():
        torch.export.save(torch.export.export(layer, (x,)), file)
    loaded = torch.export.load(file).module()
    results = [module(x) for module in (loaded, layer)]
    torch.testing.assert_close(*results)
    for result in results:
        result[0, 0].backward()
    torch.testing.assert_close(loaded.weight.grad, layer.weight.grad)


def test_a_tracer_of_real_tensors_records_the_call():
    traced = make_fx(lambda a: fusemm.matmul(a, a))(torch.eye(2))
    assert torch.equal(traced(2 * torch.eye(2)), 4 * torch.eye(2))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_torchscript_is_refused():
    fusemm.matmul(torch.eye(2), torch.eye(2))
    with pytest.raises(Unsupported, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda a: fusemm.matmul(a, a), torch.eye(2))


def test_errors_keep_their_cause():
    a = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(InvalidArgument, match="inner sizes"):
        fusemm.matmul(a, a)
    with pytest.raises(InvalidArgument, match="'b' is of type ndarray"):
        fusemm.matmul(a, a.detach().numpy().T)
    with pytest.raises(InvalidArgument, match="'b' is on meta"):
        fusemm.matmul(a, a.T.to("meta"))
    with pytest.raises(Exception, match="inner sizes"):
        torch.compile(lambda a: fusemm.matmul(a, a), fullgraph=True, backend="eager")(a)


@pytest.mark.parametrize("backend", [pytest.param(name, marks=needs_gpu) for name in ("inductor", "fusemm")])
def test_cuda_graphs_replay_both_passes(backend):
    layer = fusemm.jit(dense) if backend == "inductor" else dense
    compiled = torch.compile(
        lambda *args: layer(*args), fullgraph=True, backend=backend, mode="reduce-overhead"
    )
    for _ in range(4):
        args = inputs(16, "cuda")
        torch.testing.assert_close(
            with_gradients(compiled, args), with_gradients(dense, args), rtol=1e-4, atol=1e-4
        )
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


def test_a_quantized_weight_passes_gradients_eagerly_and_compiled():
    weight, fused = fusemm.quantize(torch.randn(12, 8), "int8", "row"), fusemm.jit(dense)

    def layer(x, bias):
        return fused(x, weight, bias)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for rows in (3, 5, 6):
        args = inputs(rows)[::2]
        wanted = with_gradients(lambda x, bias: dense(x, fusemm.dequantize(weight), bias), args)
        for fn in (layer, compiled):
            torch.testing.assert_close(with_gradients(fn, args), wanted, rtol=1e-4, atol=1e-4)


class Moody(torch.nn.Module):
    def forward(self, x):
        return x @ x * (2 if self.training else 3)

    fused = fusemm.jit(forward)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("find", [lambda m: m.fused, lambda m: fusemm.jit(m.forward), fusemm.jit])
def test_a_module_s_mode_is_followed(find, compiled):
    module, x = Moody(), torch.ones(2, 2)
    fused = find(module)
    callers = [lambda x: fused(x), lambda x: module.fused(x)]
    if compiled:
        callers = [torch.compile(each, backend="aot_eager", fullgraph=True) for each in callers]
    for training in (True, False, True):
        module.train(training)
        assert all(torch.equal(call(x), module(x)) for call in callers)
