"""Autotuning, and the caches on disk, as processes see them."""

import os
import pty
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fusemm
import pytest
import torch
from harness import HOST, Target, assert_matches, needs_gpu, widen

# Each test has a K of its own, since they share one cache.
AUTOTUNE = {"strategy": "autotune"}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def chip(request):
    return Target(request.param)


def tunings():
    return fusemm.stats()["tunings"]


def layer(x, w):
    h = (x @ w.mT).relu()
    return h, h.float().sum(0)


def operands(chip, m, n, k):
    return chip.grid(m, k, dtype=torch.float16), chip.grid(n, k, dtype=torch.float16)


def test_a_result_serves_its_bucket_and_the_default_strategy(chip):
    x, w = operands(chip, 128, 96, 8)
    fused, before = fusemm.jit(layer, **AUTOTUNE), tunings()
    assert "not tuned yet" in str(fused.plan(x, w)) and tunings() == before
    for m in (128, 127, 65):
        chip.check(layer, x[:m], w, exact=True, **AUTOTUNE)
    fused(x, w)
    assert tunings() == before + 1

    plans = fused.plan(x, w), fusemm.jit(layer).plan(x, w)
    assert all("tuned at level 1" in str(plan) and "skipped" not in str(plan) for plan in plans)
    assert plans[0].config == plans[1].config
    text = fusemm.parse("H = relu(X @ W.mT); return H, sum(cast(H, f32), axis=0)")
    assert "tuned at level 1" in str(text.plan(X=x, W=w))


def test_what_can_change_the_winner_is_tuned_apart(chip):
    x, w = operands(chip, 64, 64, 16)
    fusemm.matmul(x, w.mT, **AUTOTUNE)
    others = [
        fusemm.jit(torch.matmul).plan(x[:32], w.mT),
        fusemm.jit(torch.matmul).plan(x, w.mT.contiguous()),
        fusemm.jit(torch.matmul).plan(x.bfloat16(), w.bfloat16().mT),
        fusemm.jit(torch.matmul).plan(chip.grid(64, 17, dtype=torch.float16)[:, 1:], w.mT),
        fusemm.jit(torch.matmul, max_sms=8).plan(x, w.mT),
        fusemm.jit(torch.matmul, config=fusemm.Config(split_k=1)).plan(x, w.mT),
        fusemm.jit(torch.matmul, strategy="naive").plan(x, w.mT),
        fusemm.jit(lambda a, b: (a @ b).exp()).plan(x, w.mT),
    ]
    assert "tuned at" in str(fusemm.jit(torch.matmul).plan(x, w.mT))
    assert ["tuned at" in str(plan) for plan in others] == [False] * len(others)


def test_only_a_higher_level_tunes_again(chip):
    (x, w), counts = operands(chip, 48, 48, 32), []
    for level in (1, 2, 1, 2):
        before = tunings()
        fusemm.matmul(x, w.mT, level=level, **AUTOTUNE)
        counts.append(tunings() - before)
    assert counts == [1, 1, 0, 0]


def test_a_pinned_choice_stays(chip):
    x, w = operands(chip, 16, 72, 1024)
    options = AUTOTUNE | {"config": fusemm.Config(split_k=4)}
    chip.check(torch.matmul, x, w.mT, exact=True, **options)
    plan = fusemm.jit(torch.matmul, **options).plan(x, w.mT)
    assert plan.config.split_k == 4 and "tuned at" in str(plan)


def test_candidates_touch_neither_an_output_in_place_nor_its_gaps(chip):
    a, whole = chip.grid(40, 64), chip.grid(40, 83)
    wanted = widen(whole).clone()
    wanted[:, 1:81:2] += widen(a) @ widen(a).mT
    before = tunings()
    fusemm.addmm(whole[:, 1:81:2], a, a.mT, out=whole[:, 1:81:2], **AUTOTUNE)
    assert tunings() == before + 1
    assert_matches(whole, wanted, exact=True)


def test_rounding_nan_and_several_products_fail_no_candidate(chip):
    def block(x, up, down):
        h = torch.nn.functional.gelu(x @ up) @ down
        return h, h.argmax(-1), h.float().softmax(-1)

    x, up, down = (
        torch.randn(shape).to(chip.device).bfloat16() / 4 for shape in [(200, 128), (128, 256), (256, 64)]
    )
    x[3, 5] = torch.nan
    fused = fusemm.jit(block, **AUTOTUNE)
    fused.prepare(x, up, down)
    report = str(fused.plan(x, up, down))
    assert "tuned at" in report and "skipped" not in report


def test_racing_threads_tune_once(chip):
    (x, w), before = operands(chip, 32, 32, 160), tunings()
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: fusemm.jit(torch.matmul, **AUTOTUNE)(x, w.mT), range(4)):
            assert_matches(result, widen(x) @ widen(w).mT, exact=True)
    assert tunings() == before + 1


def test_a_bad_call_is_refused_before_it_is_tuned():
    a, before = HOST.grid(192, 192), tunings()
    with pytest.raises(fusemm.InvalidArgument, match="output 0"):
        fusemm.matmul(a, a, out=a, **AUTOTUNE)
    assert tunings() == before


@pytest.mark.parametrize("chip", [pytest.param("cuda", marks=needs_gpu)], indirect=True)
def test_a_captured_call_is_not_tuned_and_a_later_one_is(chip):
    (x, w), before = operands(chip, 16, 256, 2048), tunings()
    fused, graph = fusemm.jit(layer, **AUTOTUNE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = fused(x, w)
    assert tunings() == before
    x.neg_()
    direct = fused(x, w)
    assert tunings() == before + 1
    graph.replay()
    for results in (captured, direct):
        for result, want in zip(results, layer(widen(x), widen(w)), strict=True):
            assert_matches(result, want, exact=True)


# NumPy starts much faster than PyTorch does.
PROGRAM = """
import sys, fusemm
if sys.argv[1] == "cuda":
    import torch
    a = torch.ones(64, 64, device="cuda", dtype=torch.float16)
else:
    import numpy
    a = numpy.ones((64, 64), numpy.float16)
for rows in (64, 63):
    assert (fusemm.matmul(a[:rows], a, strategy="autotune") == 64).all()
print(fusemm.stats()["tunings"], fusemm.stats()["compiles"])
"""


def start(cache, device="cpu", program=PROGRAM, stderr=subprocess.PIPE, **variables):
    environment = os.environ | {"FUSEMM_CACHE_DIR": str(cache), "FUSEMM_LOG": "0"} | variables
    command = [sys.executable, "-c", program, device]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True)


def counts(process):
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    return [int(word) for word in output.split()]


def test_of_racing_processes_one_tunes_for_all(chip, tmp_path):
    processes = [start(tmp_path / "new/cache", chip.device) for _ in range(4)]
    assert sorted(counts(process)[0] for process in processes) == [0, 0, 0, 1]
    assert counts(start(tmp_path / "new/cache", chip.device)) == [0, 0]
    assert [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077] == []


def test_a_full_disk_costs_one_tuning_for_each_process(tmp_path):
    # The first product starts OpenMP, which may write files of its own.
    full = """
import fusemm, numpy, resource
fusemm.matmul(numpy.eye(256), numpy.eye(256))
resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))
"""
    assert counts(start(tmp_path, program=full + PROGRAM))[0] == 1
    assert list((tmp_path / "tuning").iterdir()) == []


LONG_PROGRAM = """
import fusemm, numpy
a = numpy.ones((768, 768), numpy.float32)
fusemm.matmul(a, a, strategy="autotune")
"""


def test_the_log_says_why_and_a_killed_tuner_blocks_nobody(tmp_path):
    victim = start(tmp_path, program=LONG_PROGRAM, FUSEMM_LOG="1")
    assert "tuning at level 1, since there is no record: 768x768x768 f32" in victim.stderr.readline()
    victim.send_signal(signal.SIGKILL)
    victim.communicate()
    log = start(tmp_path, program=LONG_PROGRAM, FUSEMM_LOG="1").communicate()[1]
    assert "mainloop=simd" in log and "waiting" not in log


INTERRUPTIBLE_PROGRAM = """
import signal, fusemm, numpy
signal.signal(signal.SIGINT, signal.default_int_handler)
a = numpy.ones((1024, 1024), numpy.float32)
try:
    fusemm.matmul(a, a, strategy="autotune", level=3)
except KeyboardInterrupt:
    print(fusemm.stats()["tunings"], (fusemm.matmul(a, a) == 1024).all())
"""


def test_ctrl_c_stops_a_tuning_and_the_wait_for_one(tmp_path):
    tuner = start(tmp_path, program=INTERRUPTIBLE_PROGRAM, FUSEMM_LOG="1")
    assert "tuning at level 3" in tuner.stderr.readline()
    tuner.send_signal(signal.SIGSTOP)
    try:
        waiter = start(tmp_path, program=INTERRUPTIBLE_PROGRAM, FUSEMM_LOG="1")
        assert "waiting for another" in waiter.stderr.readline()
        waiter.send_signal(signal.SIGINT)
        assert waiter.communicate() == ("0 True\n", "")
    finally:
        tuner.send_signal(signal.SIGINT)
        tuner.send_signal(signal.SIGCONT)
    assert tuner.communicate()[0] == "0 True\n"
    assert list(tmp_path.glob("tuning/*")) == []


def test_a_terminal_gets_a_progress_bar_that_is_wiped(tmp_path):
    screen, terminal = pty.openpty()
    # The bar only appears for work that takes a while.
    slow = LONG_PROGRAM.replace("768", "1536")
    process = start(tmp_path, program=slow, stderr=terminal, OMP_NUM_THREADS="1")
    process.communicate()
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert "\rfusemm: tuning [#" in shown and shown.endswith(" \r")
