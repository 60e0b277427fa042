"""einsum, tensordot and cdist: their values, and the products that they become."""

import random

import fusemm
import numpy as np
import pytest
import torch
from fusemm import InvalidArgument

EQUATIONS = {
    "bsd,hkd->bhsk": [(3, 5, 8), (4, 6, 8)],
    "bhqd,bhkd->bhqk": [(2, 3, 5, 8), (2, 3, 7, 8)],
    "bhsk,hkd->bsd": [(2, 3, 5, 4), (3, 4, 8)],
    "oi,bi->bo": [(6, 8), (5, 8)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 6)],
    "i...j,j...->...": [(2, 3, 4), (4, 3)],
    "aB, Bc": [(2, 3), (3, 4)],
    "cA": [(2, 3)],
    "iij,jkk->ik": [(3, 3, 4), (4, 2, 2)],
    "iii": [(3, 3, 3)],
    "ij,ij->i": [(3, 1), (3, 4)],
    "i,j,->ij": [(3,), (4,), ()],
    "ij,jk->ik": [(3, 0), (0, 4)],
    "bi,oij,bj->bo": [(5, 3), (2, 3, 4), (5, 4)],
    "ab,bc,cd,de,ef,fg,gh,hi,ij,jk->ak": [(2, 2)] * 10,
}


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(target, equation):
    operands = [target.grid(*shape) if shape else target.grid(1)[0] for shape in EQUATIONS[equation]]
    target.check(lambda *operands: torch.einsum(equation, *operands), *operands, exact=True)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_einsum_and_its_gradients(seed):
    rng = random.Random(seed)
    sizes = {label: rng.randint(1, 4) for label in "abcde"}
    terms = ["".join(rng.choices("abcde", k=rng.randint(0, 4))) for _ in range(rng.randint(1, 4))]
    used = sorted(set("".join(terms)))
    equation = ",".join(terms) + "->" + "".join(rng.sample(used, rng.randint(0, len(used))))
    broadcast = [{label: 1 if rng.random() < 0.15 else size for label, size in sizes.items()} for _ in terms]
    operands = [
        torch.randn([own[label] for label in term], dtype=torch.float64, requires_grad=True)
        for term, own in zip(terms, broadcast, strict=True)
    ]
    got, want = (einsum(equation, *operands) for einsum in (fusemm.jit(torch.einsum), torch.einsum))
    torch.testing.assert_close(got, want, msg=equation)
    weights = torch.randn_like(want)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, operands, weights) for y in (got, want)), msg=equation
    )


def test_the_other_forms_of_einsum():
    a, b = torch.randn(2, 3, 4), torch.randn(4, 5)
    forms = [
        lambda a, b: torch.einsum(a, [..., 0, 30], b, [30, 1]),
        lambda a, b: torch.einsum(a, [..., 0, 30], b, [30, 1], [..., 0, 1]),
        lambda a, b: torch.einsum("bij,jk->bik", [a, b]),
        lambda a, b: fusemm.einsum("bij,jk->bik", a, b),
        lambda a, b: fusemm.tensordot(a, b, 1),
    ]
    for form in forms:
        torch.testing.assert_close(fusemm.jit(form)(a, b), a @ b)
    for text in ("einsum('bij,jk->bik', a, b)", "tensordot(a, b, 1)", "tensordot(a, b, [-1], [0])"):
        torch.testing.assert_close(fusemm.parse(text)(a=a, b=b), a @ b)
    got = fusemm.jit(lambda a, b: np.einsum(a, [..., 0, 30], b, [30, 1], [1, ..., 0]))(a.numpy(), b.numpy())
    torch.testing.assert_close(torch.from_numpy(got), (a @ b).permute(2, 0, 1))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bsd,hkd->bhsk", [(3, 128, 64), (4, 64, 64)]),
        ("bqhd,bkhd->bhqk", [(2, 128, 4, 64), (2, 128, 4, 64)]),
        ("bshk,hkd->bsd", [(2, 128, 4, 64), (4, 64, 128)]),
        ("oi,bi->bo", [(128, 64), (256, 64)]),
    ],
)
def test_an_einsum_and_its_epilogue_are_one_launch(equation, shapes):
    fused = fusemm.jit(lambda a, b: torch.einsum(equation, a, b).relu(), platform="h100")
    plan = fused.plan(*(torch.empty(shape, dtype=torch.float16) for shape in shapes))
    assert (plan.launches, plan.workspace_bytes) == (1, 0)


@pytest.mark.parametrize(
    ("sizes", "chain"),
    [((4096, 512, 8, 512), lambda x, a, b: (x @ a) @ b), ((4096, 16, 512, 16), lambda x, a, b: x @ (a @ b))],
)
def test_einsum_takes_the_cheaper_order(sizes, chain):
    operands = [torch.empty(sizes[at : at + 2]) for at in range(3)]
    einsum = fusemm.jit(lambda x, a, b: torch.einsum("md,dr,rn->mn", x, a, b))
    assert einsum.text(*operands) == fusemm.jit(chain).text(*operands)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij", "names 1 operands, and got 2"),
        ("i,jk", r"'i' must have a label for each axis of shape \[2, 3\]"),
        ("ij,ik", "paired with a size of 2"),
        ("ii,jk", "paired with a size of 2"),
        ("ij,jk->l", "'l' is in no operand"),
        ("ij,jk->ii", "'i' twice"),
        ("i1,jk", "only letters"),
        ("......,jk", r"one '\.\.\.'"),
    ],
)
def test_a_wrong_equation_is_named(equation, message):
    with pytest.raises(InvalidArgument, match=message):
        fusemm.einsum(equation, torch.ones(2, 3), torch.ones(3, 4))


def exact_distances(a, b):
    return (a.double()[:, None] - b.double()).norm(dim=-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("width", [3, 128, 1000])
def test_equal_points_have_no_distance_and_no_gradient(dtype, width):
    x = (3 * torch.randn(200, width)).to(dtype).requires_grad_()
    distances = fusemm.jit(torch.cdist)(x, x)
    assert not distances.diagonal().any()
    assert not torch.autograd.grad(distances.diagonal().sum(), x)[0].any()
    error = max(torch.finfo(dtype).eps, 1e-7 if dtype == torch.float64 else 2e-3)
    torch.testing.assert_close(distances.double(), exact_distances(x, x), rtol=error, atol=0)


def test_an_offset_that_the_points_share_costs_no_digits(target):
    a, b = (1000 + torch.randn(rows, 16, device=target.device) for rows in (30, 40))
    torch.testing.assert_close(target.jit(torch.cdist)(a, b), exact_distances(a, b).float())


@pytest.mark.parametrize("outlier", [1e9, torch.inf, torch.nan])
def test_an_outlier_spoils_no_other_distance(outlier):
    a, b = torch.randn(30, 16), torch.randn(40, 16)
    a[0] = b[0] = outlier
    torch.testing.assert_close(fusemm.jit(torch.cdist)(a, b)[1:, 1:], exact_distances(a, b)[1:, 1:].float())


def test_the_gradient_of_distances_by_product():
    a, b = (5 + torch.rand(2, rows, 8, dtype=torch.float64, requires_grad=True) for rows in (30, 7))
    weights = torch.randn(2, 30, 7, dtype=torch.float64)
    got, want = (
        torch.autograd.grad(f(a, b), (a, b), weights) for f in (fusemm.jit(torch.cdist), torch.cdist)
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("rows", "mode", "multiplies"),
    [
        (25, "use_mm_for_euclid_dist_if_necessary", False),
        (26, "use_mm_for_euclid_dist_if_necessary", True),
        (2, "use_mm_for_euclid_dist", True),
        (99, "donot_use_mm_for_euclid_dist", False),
    ],
)
def test_compute_mode_chooses_the_method(rows, mode, multiplies):
    text = fusemm.jit(lambda a, b: torch.cdist(a, b, compute_mode=mode)).text(
        torch.ones(rows, 4), torch.ones(3, 4)
    )
    assert ("@" in text or "matmul" in text) == multiplies


def test_the_nearest_neighbour_holds_no_distances():
    queries, keys = (torch.empty(rows, 64, dtype=torch.float16) for rows in (8192, 65536))
    nearest = fusemm.jit(lambda q, k: torch.cdist(q, k).argmin(-1), platform="h100")
    assert nearest.plan(queries, keys).workspace_bytes < 8192 * 65536 // 8
