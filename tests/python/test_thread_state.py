"""What belongs to the calling thread reaches the threads that work for it."""

import os
import subprocess
import sys

import fusemm
import pytest
import torch

pytestmark = pytest.mark.skipif(torch.get_num_threads() < 2, reason="one thread")


@pytest.fixture
def flush_to_zero():
    yield torch.set_flush_denormal
    torch.set_flush_denormal(False)


def test_every_worker_flushes_as_the_caller_does_and_no_longer(flush_to_zero):
    a, tiny = torch.full((1024, 256), 2.0**-70), torch.full((1 << 20,), 2.0**-70)
    fused = fusemm.jit(lambda a: a @ a.mT)
    exact = fused(a)
    assert (exact.double() == 2.0**-132).all()

    assert flush_to_zero(True)
    flushed = [fused(a) for _ in range(5)]
    flush_to_zero(False)
    assert not any(result.view(torch.int32).any() for result in flushed)
    assert (tiny * tiny).view(torch.int32).all()
    assert torch.equal(fused(a), exact)


IN_A_NEW_THREAD = """
import os, sys, numpy, torch, fusemm
from concurrent.futures import ThreadPoolExecutor

a = numpy.ones((512, 512), numpy.float32)
tensor, product = torch.from_numpy(a), fusemm.jit(lambda a, b: a @ b)
launch = product.prepare(tensor, tensor)
torch.set_num_threads(1)

def threads_started_by(work):
    before = set(os.listdir("/proc/self/task"))
    work()
    return len(set(os.listdir("/proc/self/task")) - before)

for work in [
    lambda: product(tensor, tensor),
    lambda: product(a, a),
    launch,
    lambda: fusemm.quantize(a, "int4", 32),
    lambda: fusemm.Packed(a, axis=0),
]:
    with ThreadPoolExecutor(1) as pool:
        print(pool.submit(threads_started_by, work).result())
with ThreadPoolExecutor(1) as pool:
    print(pool.submit(product.plan, a[:500], a).result())
"""


def test_pytorchs_thread_count_holds_in_a_new_thread():
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    printed = subprocess.check_output([sys.executable, "-c", IN_A_NEW_THREAD], env=environment, text=True)
    assert printed.split()[:5] == ["0"] * 5
    assert "up to 1 threads" in printed
