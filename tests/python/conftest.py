import fusemm
import pytest
import torch
from harness import Target, needs_gpu


@pytest.fixture(scope="session", params=["cpu", "model", pytest.param("cuda", marks=needs_gpu)])
def target(request):
    return Target(request.param)


@pytest.fixture(params=["model", pytest.param("cuda", marks=needs_gpu)])
def gpu(request):
    return Target(request.param)


X86_LEVELS = ["avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx"]


@pytest.fixture(params=["portable", *X86_LEVELS, "neon", "neon_dot"])
def simd_level(request, monkeypatch):
    monkeypatch.setenv("FUSEMM_SIMD", request.param)
    try:
        fusemm.jit(torch.matmul).plan(torch.ones(1, 1), torch.ones(1, 1))
    except fusemm.Unsupported:
        pytest.skip(f"this processor has no {request.param}")
    return request.param


@pytest.fixture(scope="session", autouse=True)
def plain_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEMM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("FUSEMM_STRATEGY", raising=False)
        yield


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(1)
