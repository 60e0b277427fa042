"""What the GPU planner chooses, refuses and reports. None of it needs a GPU."""

import re

import fusemm
import numpy as np
import pytest
import torch
from fusemm import Config, InvalidArgument, Unsupported


def plan(m=512, n=512, k=512, dtype=torch.float16, platform="h100", **options):
    a, b = torch.empty(m, k, dtype=dtype), torch.empty(n, k, dtype=dtype)
    return fusemm.jit(lambda a, b: a @ b.mT, platform=platform, **options).plan(a, b)


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        ({"platform": "a100"}, "wgmma needs compute capability 9.0"),
        ({"dtype": torch.float64}, "wgmma does not take f64"),
        ({"dtype": torch.float32}, "tensor cores would narrow f32 operands, which needs precision=tf32"),
        ({"k": 509}, "TMA cannot load an operand: a stride is not a multiple of 16 bytes"),
    ],
)
def test_the_report_lists_rejected_candidates_under_their_reason(problem, reason):
    report = str(plan(**problem))
    assert f"  rejected: {reason}\n    mainloop=wgmma tile=" in report
    assert report.count(reason) == 1


def test_the_report_gives_the_choice_and_ranks_the_others():
    chosen = plan(2048, 2048, 2048)
    report = str(chosen)
    assert "chosen: mainloop={} tile={}x{}x{} ".format(chosen.config.mainloop, *chosen.config.tile) in report
    estimates = [float(time) for time in re.findall(r"passed over: .*, about ([\d.]+) us", report)]
    assert len(estimates) == 5 and estimates == sorted(estimates)
    assert report.count("  kernel: ") == chosen.launches


@pytest.mark.parametrize(
    ("pinned", "reason"),
    [
        ({"mainloop": "wgmma", "tile": (128, 128, 32)}, "its tiles have a K of 64"),
        ({"mainloop": "wgmma", "tile": (256, 256, 64)}, "accumulators and codes in registers"),
        ({"mainloop": "wgmma", "tile": (128, 256, 64), "stages": 9}, "bytes of shared memory"),
        ({"mainloop": "wgmma", "cluster": (3, 1)}, "a cluster has 1, 2 or 4 blocks"),
        ({"mainloop": "mma", "tile": (96, 64, 64)}, "powers of two"),
        ({"mainloop": "mma", "stages": 1}, "two stages or more"),
        ({"mainloop": "mma", "pingpong": True}, "only wgmma has a ping-pong schedule"),
        ({"mainloop": "mma", "cluster": (2, 1)}, "only wgmma runs in clusters"),
        ({"mainloop": "gemv", "tile": (32, 16, 256)}, "by 1, 2, 4 or 8"),
        ({"mainloop": "simt", "stages": 3}, "its number of stages is 2"),
        ({"split_k": 64, "tile": (64, 64, 64)}, "K has only 8 steps to split"),
        ({"split_k": 2, "stream_k": True}, "exclude each other"),
    ],
)
def test_a_pinned_config_that_cannot_run_says_why(pinned, reason):
    with pytest.raises(Unsupported, match=reason):
        plan(config=Config(**pinned))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"strategy": "residue_first", "dtype": torch.float32}, "takes f16 or bf16 operands, not f32"),
        ({"strategy": "residue_first", "config": Config(mainloop="wgmma")}, "runs on the mma loop"),
        ({"strategy": "naive", "config": Config(split_k=2)}, "no choices to pin"),
        ({"config": Config(mainloop="wgmma", cluster=(2, 1)), "max_sms": 1}, "more SMs than max_sms"),
    ],
)
def test_options_that_contradict_each_other_do_not_fall_back(options, reason):
    with pytest.raises(Unsupported, match=reason):
        plan(**options)


def test_extreme_pins_are_planned_or_refused():
    large = 2**31 - 1
    pins = [{field: large} for field in ("stages", "epilogue_stages", "swizzle", "split_k")]
    for field, rest in (("tile", (64, 64, 64)), ("warps", (4, 1, 1)), ("cluster", (1, 1))):
        for axis in range(len(rest)):
            pins += [{field: (*rest[:axis], size, *rest[axis + 1 :])} for size in (1, 2**30, large)]
    for pinned in pins:
        try:
            chosen = plan(config=Config(**pinned)).config
        except Unsupported as error:
            assert "every candidate was rejected" in str(error)
        else:
            assert {field: getattr(chosen, field) for field in pinned} == pinned


@pytest.mark.parametrize("platform", ["h100", "a100"])
def test_a_chosen_config_can_be_pinned(platform):
    for sizes in ((1, 4096, 4096), (16, 512, 16384), (1000, 1001, 509), (2048, 2048, 64)):
        chosen = plan(*sizes, platform=platform)
        assert plan(*sizes, platform=platform, config=chosen.config).source == chosen.source


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f32", torch.float32)])
def test_the_catalogue_grows_with_the_level_and_every_entry_fits(name, dtype):
    few, more, every = (fusemm.configs(name, level) for level in (1, 2, 3))
    assert few and few == [config for config in more if config in few]
    assert more == [config for config in every if config in more]
    assert all(every.count(config) == 1 for config in every)
    for config in every:
        chosen = plan(dtype=dtype, platform="a100", precision="tf32", config=config).config
        assert (chosen.tile, chosen.warps, chosen.stages) == (config.tile, config.warps, config.stages)


def test_the_catalogue_names_what_it_knows():
    with pytest.raises(InvalidArgument, match="f16, bf16, f32"):
        fusemm.configs("f64")
    with pytest.raises(InvalidArgument, match="1, 2, 3"):
        fusemm.configs("f16", 4)


@pytest.mark.parametrize("tokens", [2, 16, 32])
@pytest.mark.parametrize("weight", [(28672, 4096), (14336, 4096), (37888, 3584), (128_256, 2048)], ids=str)
def test_a_few_tokens_stream_large_weights_by_tma(tokens, weight):
    assert plan(tokens, *weight).config.mainloop == "wgmma"


def test_many_sizes_share_a_few_kernels():
    scaled = fusemm.jit(lambda x, w, alpha: alpha * (x @ w.mT).float(), platform="h100")
    w = torch.empty(256, 256, dtype=torch.float16)
    sources = {scaled.plan(w.new_empty(m, 256), w, float(m)).source for m in range(1, 2049, 7)}
    assert len(sources) <= 10


@pytest.mark.parametrize("axis", range(3))
def test_an_axis_past_32_bits_is_counted_in_64(axis):
    m, n, k = (2**31 + 64 if other == axis else 8 for other in range(3))
    a, b = (np.broadcast_to(np.float16(0), shape) for shape in ((m, k), (k, n)))
    assert "using Index = i64" in fusemm.jit(lambda a, b: a @ b, platform="h100").plan(a, b).source


def test_a_kernel_s_name_says_its_step():
    def gated(x, w):
        gate, value = (x @ w.mT).chunk(2, -1)
        return torch.nn.functional.silu(gate) * value

    x = torch.empty(2048, 2048, dtype=torch.bfloat16)
    assert "fusemm_wgmma_paired_sigmoid_mul(" in fusemm.jit(gated, platform="h100").plan(x, x).source
