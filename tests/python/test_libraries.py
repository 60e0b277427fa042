"""What each array library asks of a call: gradients, versions, streams and allocators."""

import fusemm
import numpy as np
import pytest
import torch
from fusemm import InvalidArgument, Unsupported
from fusemm._kinds import KINDS
from harness import HOST, assert_matches, widen
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad


def layer(a, b):
    h = a @ b
    return h, h.sum(0), h.argmax(1)


def test_a_gradient_is_never_dropped_in_silence():
    a, w = HOST.grid(4, 4), torch.nn.Parameter(HOST.grid(4, 4))
    fused = fusemm.jit(lambda a, w: a @ w)
    with torch.no_grad():
        assert torch.equal(fused(a, w), a @ w)
        launch = fused.prepare(a, w)
    with torch.inference_mode():
        assert torch.equal(fused(a, w, out=torch.empty(4, 4)), a @ w)
    assert fused.plan(a, w).launches == 1
    for call in (lambda: fused(a, w, out=a.clone()), launch, lambda: fused(a, a, out=w)):
        with pytest.raises(Unsupported, match=r"('w'|output 0) requires a gradient"):
            call()
    with forward_ad.dual_level(), pytest.raises(Unsupported, match="forward-mode"):
        fused(a, forward_ad.make_dual(a, a))


def test_autograd_sees_that_an_output_was_overwritten():
    a, saved = HOST.grid(4, 4), HOST.grid(4, 4)
    launch = fusemm.jit(torch.mm).prepare(a, a, out=saved)
    for overwrite in (launch, lambda: fusemm.matmul(a, a, out=saved)):
        loss = (torch.ones(4, requires_grad=True) * saved).sum()
        overwrite()
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


def test_fake_tensors_give_fake_results():
    with FakeTensorMode():
        results = fusemm.jit(layer)(torch.empty(2, 3), torch.empty(3, 4))
    assert [(type(result), *result.shape) for result in results] == [
        (FakeTensor, 2, 4),
        (FakeTensor, 4),
        (FakeTensor, 2),
    ]


def without_storage(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "spoil, error, message",
    [
        (lambda b: torch.complex(b, b).conj().imag, Unsupported, "'b' is a lazily negated"),
        (torch.Tensor.to_sparse, Unsupported, "'b' is not plain"),
        (lambda b: b.to("meta"), Unsupported, "'b'.*meta"),
        (without_storage, InvalidArgument, "'b' has a null address"),
        (lambda b: without_storage(b.repeat(2, 1)[4:]), InvalidArgument, "'b' has a null address"),
        (torch.Tensor.numpy, InvalidArgument, "'b' is .*ndarray.*PyTorch"),
    ],
)
def test_a_tensor_that_is_not_what_it_seems(spoil, error, message):
    with pytest.raises(error, match=message):
        fusemm.matmul(HOST.grid(4, 4), spoil(HOST.grid(4, 4)))


def test_a_tensor_under_vmap_is_refused():
    with pytest.raises(Unsupported, match="argument 'a'"):
        torch.vmap(fusemm.matmul)(HOST.grid(2, 4, 4), HOST.grid(2, 4, 4))


def test_pytorch_without_the_exchange_api(monkeypatch):
    monkeypatch.setattr(KINDS[torch.Tensor], "_exchanges", False)
    monkeypatch.setattr(KINDS[torch.Tensor], "plain", None)
    HOST.check(
        layer, HOST.grid(9, 8, dtype=torch.bfloat16)[1:], HOST.grid(5, 8, dtype=torch.bfloat16).T, exact=True
    )


def test_results_ignore_pytorchs_default_device():
    a = HOST.grid(4, 4)
    with torch.device("meta"):
        result = fusemm.jit(lambda a: a @ a + torch.arange(4))(a)
    assert torch.equal(result, a @ a + torch.arange(4))


def test_read_only_arrays_are_inputs():
    a = np.broadcast_to(np.arange(4.0), (3, 4))
    np.testing.assert_array_equal(fusemm.matmul(a, a.T), a @ a.T, strict=True)


def test_numpy_takes_bf16_from_ml_dtypes():
    bf16 = pytest.importorskip("ml_dtypes", minversion="0.7").bfloat16
    pytest.importorskip("numpy", minversion="2.5")
    a, b = HOST.grid(24, 16).numpy(), HOST.grid(16, 8).numpy()
    result = fusemm.matmul(a.astype(bf16), b.astype(bf16))
    np.testing.assert_array_equal(result, (a @ b).astype(bf16), strict=True)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_jax(platform, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if platform == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("no GPU")
    device = jax.devices(platform)[0]
    a, b = HOST.grid(24, 16).numpy(), HOST.grid(16, 8).numpy()
    args = [jax.device_put(array, device).astype("bfloat16") for array in (a, b)]

    results = fusemm.jit(layer)(*args)
    for result, like, want in zip(results, layer(*args), layer(a, b), strict=True):
        assert isinstance(result, jax.Array) and result.devices() == {device} and result.dtype == like.dtype
        np.testing.assert_array_equal(result, want.astype(like.dtype))
    total = fusemm.jit(lambda a, k: a.astype("float32").sum() * k)
    assert [float(result) for result in (total(args[0], 1.0), total(args[0], 2.0))] == [a.sum(), 2 * a.sum()]
    scaled = fusemm.jit(lambda a, k: a * k)
    np.testing.assert_array_equal([scaled(args[0], 1.0), scaled(args[0], 2.0)], [a, 2 * a])
    assert not jax.numpy.zeros(a.shape, "bfloat16", device=device).any()
    quantized = fusemm.quantize(args[0], "int8", "row")
    np.testing.assert_allclose(fusemm.dequantize(quantized), a, atol=0.02)
    with pytest.raises(InvalidArgument, match="immutable"):
        fusemm.matmul(*args, out=results[0])
    with pytest.raises(Unsupported, match="transformations"):
        jax.jit(fusemm.matmul)(*args)


@pytest.mark.parametrize("settings", [(False, True, False), (True, False, True)])
def test_jaxs_x64_setting_is_followed(settings):
    jax = pytest.importorskip("jax")
    a = jax.device_put(HOST.grid(8, 8).numpy(), jax.devices("cpu")[0])
    fused = fusemm.jit(layer)
    for is_wide in settings:
        with jax.enable_x64(is_wide):
            for result, want in zip(fused(a, a), layer(a, a), strict=True):
                np.testing.assert_array_equal(result, want, strict=True)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
class TestOnTheGpu:
    @staticmethod
    def operands():
        return HOST.grid(512, 64, dtype=torch.float16).cuda(), HOST.grid(64, 512, dtype=torch.float16).cuda()

    @staticmethod
    def check(results, a, b):
        for result, want in zip(results, layer(widen(a), widen(b)), strict=True):
            assert_matches(result, want, exact=True)

    def test_a_tensor_on_the_wrong_device_is_named(self):
        a, b = self.operands()
        with pytest.raises(InvalidArgument, match="argument 'b' is on cpu, but argument 'a' is on cuda:0"):
            fusemm.matmul(a, b.cpu())
        with pytest.raises(InvalidArgument, match="output 0 is on cpu"):
            fusemm.matmul(a, b, out=torch.empty(512, 512, dtype=a.dtype))
        with pytest.raises(InvalidArgument, match="host tensors"):
            fusemm.matmul(a, b, backend="model")

    def test_calls_and_prepared_calls_follow_the_current_stream(self):
        (a, b), fused = self.operands(), fusemm.jit(layer)
        for call in (lambda: fused(a, b), fused.prepare(a, b)):
            call()
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(100_000_000)
                a.neg_()
                self.check(call(), a, b)

    def test_a_captured_call_keeps_its_workspace(self):
        (a, b), fused, graph = self.operands(), fusemm.jit(layer), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = fused(a, b)
        for _ in range(2):
            fused(*self.operands())
            a.neg_()
            graph.replay()
            self.check(results, a, b)

    def test_cupy(self):
        cupy = pytest.importorskip("cupy")
        a, b = (tensor.cpu() for tensor in self.operands())
        with cupy.cuda.Stream(non_blocking=True):
            results = fusemm.jit(layer)(-cupy.asarray(-a.numpy()), cupy.asarray(b.numpy()))
            assert all(isinstance(result, cupy.ndarray) for result in results)
            self.check([torch.from_numpy(result.get()) for result in results], a, b)
