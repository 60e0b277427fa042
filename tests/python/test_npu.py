"""Tilings for Ascend NPUs, and their replay by the model."""

import json
import pickle
from functools import partial
from itertools import product
from math import ceil

import fusemm
import pytest
import torch
from fusemm import InvalidArgument, Tiling, Unsupported
from harness import HOST
from hypothesis import given, settings
from hypothesis import strategies as st

B1, B4 = "ascend910b1", "ascend910b4"
KIB = 1024
ELEMENT_BYTES = {"int8": 1, "f16": 2, "bf16": 2, "f32": 4}
grid = HOST.grid


def check(fn, *args, platform=B1, **options):
    return HOST.check(fn, *args, backend="model", platform=platform, **options)


def edited(tiling, **fields):
    return Tiling.from_json(json.dumps(json.loads(tiling.to_json()) | fields))


def halves(*shapes):
    return [grid(*shape, dtype=torch.float16) for shape in shapes]


def test_a_large_product_gets_the_usual_base_block():
    tiling = fusemm.tiling(4096, 4096, 4096, B1)
    assert (tiling.used_cores, tiling.base_shape, tiling.l0_buffers) == (24, (128, 256, 64), (2, 2, 1))
    assert fusemm.tiling(4096, 4096, 4096, B4).used_cores == 20
    assert fusemm.tiling(4096, 4096, 4096, B1, dtype=torch.float32).base_shape == (128, 256, 32)


def test_the_split_keeps_cores_busy_and_then_loads_least():
    assert fusemm.tiling(1536, 1024, 64, B1).core_shape == (256, 256, 64)
    assert fusemm.tiling(16, 24000, 64, B1, cores=3).core_shape == (16, 8000, 64)
    assert fusemm.tiling(1, 17, 3, B1).used_cores == 2


def test_a_small_operand_stays_in_l1():
    tiling = fusemm.tiling(128, 30720, 512, B1)
    assert tiling.steps[2] * tiling.base_shape[2] == 512
    assert tiling.depths[0] == tiling.steps[2]


def test_the_json_has_the_vendors_fields_and_reads_back():
    tiling = fusemm.tiling(128, 30720, 64, B1, cores=20, bias=True)
    assert json.loads(tiling.to_json()) == {
        "usedCoreNum": 20, "M": 128, "N": 30720, "Ka": 64, "Kb": 64,
        "singleCoreM": 128, "singleCoreN": 1536, "singleCoreK": 64, "baseM": 128, "baseN": 256, "baseK": 64,
        "stepM": 1, "stepN": 1, "stepKa": 1, "stepKb": 1, "depthA1": 1, "depthB1": 2,
        "dbL0A": 2, "dbL0B": 2, "dbL0C": 1, "iterateOrder": 0, "isBias": 1,
    }  # fmt: skip
    for copy in edited(tiling, transLength=0), pickle.loads(pickle.dumps(tiling)):
        assert copy == tiling and hash(copy) == hash(tiling)
    assert edited(tiling, iterateOrder=1).order == "n_first"


@pytest.mark.parametrize("fields", [{"Kb": 65}, {"isBias": 2}, {"baseM": "16"}, {"stepN": None}])
def test_bad_json_names_the_field(fields):
    with pytest.raises(InvalidArgument, match=next(iter(fields))):
        edited(fusemm.tiling(64, 64, 64, B1), **fields)


sizes = st.one_of(st.integers(1, 300), st.integers(1, 70_000), st.just(2**31 - 1))
budgets = st.fixed_dictionaries(
    {"l1_bytes": st.integers(4 * KIB, 512 * KIB), "l0c_bytes": st.integers(KIB, 128 * KIB)}
    | {name: st.integers(KIB, 64 * KIB) for name in ("l0a_bytes", "l0b_bytes")}
)


CHIP_BYTES = {"l1_bytes": 512 * KIB, "l0a_bytes": 64 * KIB, "l0b_bytes": 64 * KIB, "l0c_bytes": 128 * KIB}


def assert_keeps_the_vendors_rules(m, n, k, cores, dtype, trans_a, trans_b, bias, budget):
    """Those of TCubeTiling, with the further ones of its MDL template."""
    tiling = fusemm.tiling(m, n, k, B1, cores, dtype, trans_a, trans_b, bias, **budget)
    (base_m, base_n, base_k), (core_m, core_n, core_k) = tiling.base_shape, tiling.core_shape
    size = ELEMENT_BYTES[dtype]
    c0 = 32 // size
    assert base_m % 16 == base_n % 16 == base_k % 16 == base_k % c0 == 0
    assert ceil(m / core_m) * ceil(n / core_n) == tiling.used_cores <= cores
    assert core_m <= m and core_n <= n and core_k == k
    a = (ceil(base_m / c0) * c0 if trans_a else base_m) * base_k * size
    b = (base_n if trans_b else ceil(base_n / c0) * c0) * base_k * size
    assert set(tiling.l0_buffers) <= {1, 2}
    assert a * tiling.l0_buffers[0] <= budget["l0a_bytes"]
    assert b * tiling.l0_buffers[1] <= budget["l0b_bytes"]
    assert base_m * base_n * 4 * tiling.l0_buffers[2] <= budget["l0c_bytes"]
    assert a * tiling.depths[0] + b * tiling.depths[1] + bias * base_n * 4 <= budget["l1_bytes"]
    assert bias * base_n * 4 <= KIB
    loads_along_k = [ceil(k / (base_k * step)) for step in tiling.steps[2:]]
    assert max(loads_along_k) % min(loads_along_k) == 0
    for axis in 0, 1:
        assert tiling.depths[axis] / (tiling.steps[axis] * tiling.steps[2 + axis]) in (1, 2)
        assert tiling.steps[axis] == 1 or loads_along_k[axis] == 1


flags = st.booleans()


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    sizes,
    sizes,
    sizes,
    st.integers(1, 24),
    st.sampled_from(list(ELEMENT_BYTES)),
    flags,
    flags,
    flags,
    budgets,
)
def test_every_tiling_keeps_to_its_budgets(m, n, k, cores, dtype, trans_a, trans_b, bias, budget):
    assert_keeps_the_vendors_rules(m, n, k, cores, dtype, trans_a, trans_b, bias, budget)


@pytest.mark.parametrize("dtype", ["int8", "f16", "f32"])
def test_ragged_shapes_keep_the_vendors_rules(dtype):
    shapes = product([1, 70, 512, 5000], [17, 680, 9001], [1, 16, 33, 48, 141, 200, 1000, 4100, 70_001])
    for shape, layout in product(shapes, product([False, True], repeat=3)):
        assert_keeps_the_vendors_rules(*shape, 24, dtype, *layout, CHIP_BYTES)


def test_int8_along_k_needs_whole_lines():
    tiling = fusemm.tiling(512, 680, 141, B1, dtype="int8", trans_b=True)
    assert tiling.base_shape[2] == 160
    a, b = (torch.randint(-128, 128, (rows, 141), dtype=torch.int8) for rows in (512, 680))
    wanted = a.int() @ b.int().mT
    run = partial(fusemm.matmul, out_dtype="int32", backend="model", platform=B1)
    assert torch.equal(run(a, b.mT, config=tiling), wanted)
    shallow = edited(tiling, baseK=144)
    assert torch.equal(run(a, b.mT.contiguous(), config=shallow), wanted)
    with pytest.raises(Unsupported, match=r"baseK is 144.*multiple of 32"):
        run(a, b.mT, config=shallow)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"base_shape": (256, 16, 256)}, "L0A"),
        ({"base_shape": (16, 256, 256)}, "L0B"),
        ({"base_shape": (256, 256, 16)}, "L0C"),
        ({"base_shape": (16, 512, 16), "bias": True}, "bias table"),
        ({"base_shape": (128, 256, 64), "l1_bytes": 40 * KIB}, "L1"),
        ({"l0c_bytes": 1000}, "L0C"),
        ({"l0a_bytes": 65 * KIB}, "L0A"),
        ({"base_shape": (24, 16, 16)}, "multiple of 16"),
        ({"base_shape": (16, 16, 48), "dtype": "int8", "trans_b": True}, "multiple of 32"),
        ({"base_shape": (16, 16)}, "base_shape"),
        ({"cores": 25}, "cores is 25"),
        ({"cores": 0}, "cores is 0"),
        ({"cores": 1.5}, "cores is 1.5"),
        ({"m": 0}, "at least 1"),
        ({"platform": "h100"}, "ascend910b4"),
    ],
)
def test_an_impossible_request_names_its_cause(request_, cause):
    with pytest.raises(InvalidArgument, match=cause):
        fusemm.tiling(**{"m": 512, "n": 512, "k": 512, "platform": B1} | request_)


def test_lines_of_int8_are_padded_along_the_axis_that_is_contiguous():
    request = {"dtype": "int8", "base_shape": (16, 32, 64), "l0a_bytes": KIB}
    assert fusemm.tiling(64, 64, 64, B1, **request).l0_buffers[0] == 1
    with pytest.raises(InvalidArgument, match="L0A"):
        fusemm.tiling(64, 64, 64, B1, trans_a=True, **request)


def gated(a, b, c):
    gate, up = (a @ b + c).chunk(2, -1)
    return gate.relu() * up


EPILOGUES = {
    "bias": lambda a, b, c: (a @ b + c).relu(),
    "reductions": lambda a, b, c: ((a @ b).float().sum(-2), (a @ b + c).amax(), (a @ b).argmax(-1)),
    "softmax": lambda a, b, c: (a @ b * 0.125).float().softmax(-1),
    "transposed": lambda a, b, c: (a @ b - c).mT.contiguous(),
    "sliced": lambda a, b, c: (a @ b)[..., 3::2, :50],
    "gated": gated,
    "chained": lambda a, b, c: ((a @ b).clamp(-2, 2) @ b.mT).float(),
}


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("pinned", [False, True])
def test_any_epilogue_is_replayed(name, batch, pinned):
    config = fusemm.tiling(70, 100, 40, B4, cores=5, base_shape=(16, 32, 16)) if pinned else None
    args = halves((*batch, 70, 40), (40, 100), (100,))
    check(EPILOGUES[name], *args, platform=B4, config=config)
    op = fusemm.jit(EPILOGUES[name], platform=B4, config=config)
    chosen = op.plan(*args).config
    assert chosen == config or not pinned
    assert fusemm.jit(EPILOGUES[name], platform=B4, config=chosen).plan(*args).config == chosen


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_valid_record_is_replayed(data):
    def draw(least, most):
        return data.draw(st.integers(least, most))

    m, n, k = draw(1, 90), draw(1, 90), draw(1, 90)
    fields = {"singleCoreM": draw(ceil(m / 4), m + 5), "singleCoreN": draw(ceil(n / 5), n + 5)}
    fields |= {"usedCoreNum": draw(20, 24), "iterateOrder": draw(0, 1)}
    fields |= {f"base{axis}": 16 * draw(1, 3) for axis in "MNK"}
    fields |= {name: draw(1, 3) for name in ("stepM", "stepN", "stepKa", "stepKb")}
    fields |= {f"dbL0{buffer}": draw(1, 2) for buffer in "ABC"}
    fields["depthA1"] = fields["stepM"] * fields["stepKa"] * draw(1, 2)
    fields["depthB1"] = fields["stepN"] * fields["stepKb"] * draw(1, 2)
    a, b = grid(k, m).mT if draw(0, 1) else grid(m, k), grid(n, k).mT if draw(0, 1) else grid(k, n)
    check(torch.matmul, a, b, exact=True, config=edited(fusemm.tiling(m, n, k, B1), **fields))


def test_int8_sums_are_exact():
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((33, 2000), (2000, 50)))
    result = fusemm.matmul(a, b, out_dtype="int32", backend="model", platform=B1)
    assert torch.equal(result, a.int() @ b.int())


def test_the_plan_is_the_tiling_of_the_same_request():
    a, b, bias = halves((300, 200), (1000, 200), (1000,))
    plan = fusemm.jit(torch.nn.functional.linear, platform=B1).plan(a, b, bias)
    assert plan.config == fusemm.tiling(300, 1000, 200, B1, trans_b=True, bias=True)
    assert (plan.launches, plan.source) == (1, "")
    assert "rejected" in str(plan)


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"M": 60}, InvalidArgument, "60 x 64 x 64.*64 x 64 x 64"),
        ({"usedCoreNum": 2}, InvalidArgument, "each needs a core"),
        ({"singleCoreK": 32}, InvalidArgument, "all of K"),
        ({"singleCoreM": 0}, InvalidArgument, "core_shape"),
        ({"baseN": 40}, InvalidArgument, "multiple of 16"),
        ({"depthA1": 7}, InvalidArgument, "depth of A"),
        ({"dbL0C": 3}, InvalidArgument, "l0_buffers"),
        ({"usedCoreNum": 21}, Unsupported, "21 cores"),
        ({"baseM": 1024}, Unsupported, "L0A"),
        ({"stepKb": 300, "depthB1": 300}, Unsupported, "L1"),
    ],
)
def test_a_wrong_record_is_refused_before_anything_is_written(fields, error, cause):
    a, out = grid(64, 64, dtype=torch.float16), torch.ones(64, 64, dtype=torch.float16)
    config = edited(fusemm.tiling(64, 64, 64, B4), **fields)
    with pytest.raises(error, match=cause):
        fusemm.matmul(a, a, out=out, backend="model", platform=B4, config=config)
    assert (out == 1).all()


def test_choices_do_not_cross_between_npus_and_other_chips():
    a = grid(16, 16)
    with pytest.raises(InvalidArgument, match=B1):
        fusemm.matmul(a, a, config=fusemm.tiling(16, 16, 16, B1))
    with pytest.raises(Unsupported, match="stages=3"):
        check(torch.matmul, a, a, config=fusemm.Config(stages=3))
    with pytest.raises(Unsupported, match="residue_first"):
        check(torch.matmul, a, a, strategy="residue_first")
    with pytest.raises(Unsupported, match="f64"):
        check(torch.matmul, a.double(), a.double())
