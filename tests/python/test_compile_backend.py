"""torch.compile(backend="fusemm"): what it fuses. tests/models runs whole models through it."""

import fusemm
import pytest
import torch
import torch.nn.functional as F
from rewriting import rewritten


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def heads(h):
    return h.unflatten(-1, (-1, 32)).transpose(1, 2)


def rope(x, w, v, r):
    q, angles = heads(x @ w), r[0, :, :32]
    return q * angles.cos() + torch.cat((-q[..., 16:], q[..., :16]), -1) * angles.sin()


def residual_norm(x, w, v, r):
    wide = (x @ w + r).double()
    return (wide * wide.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)


def long_norm(x, w, v, r):
    return residual_norm(x, w.repeat(1, 4), v, r.repeat(1, 1, 4))


def through_a_sort(x, w, v, r):
    h = x @ w
    return h.sort().values + h


def saved_and_overwritten(x, w, v, r):
    h = x @ w + r
    r.mul_(2)
    return h, h.view(2, -1)


# Each takes x [2, 6, 8], w [8, 192], v [192] and r [2, 6, 192]. Then come the epilogues that it should get,
# and a reason that the report should give.
LAYERS = {
    "gelu": (lambda x, w, v, r: F.gelu(F.linear(x, w.T, v)), ["mul mul erf add mul"], None),
    "tanh_gelu": (lambda x, w, v, r: F.gelu(x @ w, approximate="tanh") > r, None, None),
    "two_weights": (lambda x, w, v, r: (x @ w[:, :96]).relu() * (x @ w[:, 96:]), ["relu mul"], None),
    "halves": (lambda x, w, v, r: torch.mul(*(x @ w).chunk(2, -1)), ["mul"], None),
    "silu": (lambda x, w, v, r: F.silu(x @ w) * r, None, None),
    "rope": (rope, ["mul neg cat mul add"], None),
    "permuted_store": (lambda x, w, v, r: heads(x @ w + v).contiguous(), ["add clone"], None),
    "views_only": (lambda x, w, v, r: [heads(part) for part in (x @ w).split(64, -1)], [""], None),
    "column_sums": (lambda x, w, v, r: (x @ w * r.tanh()).sum((0, 1)), ["tanh mul sum"], None),
    "short_softmax": (lambda x, w, v, r: (x @ x.mT).softmax(-1), ["amax sub exp sum div"], None),
    "masked": (lambda x, w, v, r: (x @ w).masked_fill(r > 0, -torch.inf), ["gt where"], None),
    "short_norm": (residual_norm, None, None),
    "long_norm": (long_norm, ["add"], "less memory traffic"),
    "unknown": (through_a_sort, [""], "from a later kernel"),
    "transposed_self": (lambda x, w, v, r: (h := x @ x.mT) + h.mT, [""], "a second kernel"),
    "broadcast": (lambda x, w, v, r: (x @ w[:, :1]) * r, [""], "broadcasts the product"),
    "exponent": (lambda x, w, v, r: (x @ w * 0 + 1000).log10().floor(), ["mul add log10 floor"], None),
    "integer_cast": (lambda x, w, v, r: (x @ w * 100).int().to(torch.int8), ["mul"], "torch.int32"),
    "two_products_meet": (lambda x, w, v, r: x @ w + x @ w[:, :4] @ w[:4], ["add", "", ""], None),
    "mutation": (saved_and_overwritten, ["add"], None),
}


@pytest.mark.parametrize("name", LAYERS)
def test_what_is_fused_and_why_the_rest_is_not(target, name):
    layer, epilogues, reason = LAYERS[name]
    args = [target.grid(*shape, step=0.5) for shape in ((2, 6, 8), (8, 192), (192,), (2, 6, 192))]
    decisions = []
    got = rewritten(layer, decisions, target.options)(*(arg.clone() for arg in args))
    torch.testing.assert_close(got, layer(*args), check_stride=True)
    assert all(decision.program for decision in decisions)
    if epilogues is None:
        assert [decision.left for decision in decisions] == [()]
    else:
        assert [" ".join(decision.fused) for decision in decisions] == epilogues
    assert reason is None or reason in str(decisions[0])


def fused_softmax(columns, options):
    x, w, decisions = torch.randn(8, 16), torch.randn(16, columns), []
    got = rewritten(lambda x, w: (x @ w).softmax(-1), decisions, options, dynamic=False)(x, w)
    torch.testing.assert_close(got, (x @ w).softmax(-1))
    return "div" in decisions[0].fused


def test_the_planner_of_the_device_says_how_long_a_fused_row_may_be():
    assert fused_softmax(384, {})
    assert not fused_softmax(384, {"backend": "model"})
    assert not fused_softmax(4096, {})


def test_a_strategy_that_cannot_run_does_not_fall_back_to_inductor():
    options = {"backend": "model", "strategy": "residue_first"}
    with pytest.raises(fusemm.Unsupported, match="residue_first takes f16"):
        rewritten(lambda a: (a @ a).relu(), [], options)(torch.eye(8))


def test_narrow_values_stay_in_registers_and_activations_are_put_together_again():
    def layer(x, w, v):
        return F.gelu(x @ w), F.silu(x @ v)

    args, decisions = [torch.randn(8, 8, dtype=torch.bfloat16) for _ in range(3)], []
    got = rewritten(layer, decisions)(*args)
    torch.testing.assert_close(got, fusemm.jit(layer)(*args), rtol=2**-7, atol=0)
    assert ["erfc(" in decisions[0].program, "cast(" in decisions[0].program] == [True, False]


def test_training_with_any_batch_size_fuses_both_passes():
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 4))
    decisions = []
    compiled = rewritten(model, decisions, dynamic=True)
    for shape in ((3, 5, 8), (2, 7, 8)):
        x = torch.randn(shape)
        got, want = (
            torch.autograd.grad(fn(x).square().sum(), list(model.parameters())) for fn in (compiled, model)
        )
        torch.testing.assert_close(got, want)
    assert len(decisions) == 5
    assert any({"exp", "sum"} <= set(decision.fused) for decision in decisions)


def test_a_backward_pass_meets_the_values_that_the_forward_pass_reduced():
    x, w = (10 * torch.randn(shape, dtype=torch.bfloat16) for shape in ((16, 8), (8, 24)))
    shift = torch.zeros(16, 1, requires_grad=True)
    decisions = []
    rewritten(lambda x, w, shift: 2 * (x @ w + shift).softmax(-1), decisions)(x, w, shift).sum().backward()
    assert "div" in decisions[0].fused
    torch.testing.assert_close(shift.grad, torch.zeros(16, 1))


def test_a_weight_at_an_odd_address_is_copied():
    weight = torch.frombuffer(bytearray(257), dtype=torch.float32, offset=1).view(8, 8).copy_(torch.eye(8))
    x = torch.randn(8, 8)
    with pytest.warns(UserWarning, match="clone such weights"):
        assert torch.equal(rewritten(lambda x, w: x @ w, [])(x, weight), x)


def test_a_product_outside_the_language_is_left():
    a, decisions = torch.randint(9, (20, 24)), []
    assert torch.equal(rewritten(lambda a: a @ a.T, decisions)(a), a @ a.T)
    assert (
        str(decisions[0]) == "mm int64 [20, 24] @ [24, 20]: not taken\n    left mm: its result is torch.int64"
    )


def test_the_entry_point_leads_through_inductor(target):
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32)).to(
        target.device
    )
    decisions, x = [], target.grid(5, 32)
    options = {"report": decisions.append, "size_asserts": True, **target.options}
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend="fusemm", options=options)(x), model(x))
    assert [decision.fused for decision in decisions] == [("relu",), ()]


@pytest.mark.parametrize("options", [{"precison": "tf32"}, {"report": True}, {"config": fusemm.Config()}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(Exception, match=f"InvalidArgument: .*{next(iter(options))}"):
        torch.compile(lambda a: a @ a, backend="fusemm", options=options)(torch.eye(2))


def test_a_comparison_rounds_its_number_as_pytorch_does():
    def layer(x, mask):
        h = x @ x
        return h.masked_fill(mask == -1e4, 0) + (mask <= -1e4) * h * h + (h.masked_fill(mask < 0, 0.1) == 0.1)

    x, mask = torch.ones(4, 4, dtype=torch.bfloat16), torch.eye(4, dtype=torch.bfloat16) * -1e4
    decisions = []
    assert torch.equal(rewritten(layer, decisions)(x, mask), layer(x, mask))
    assert {"eq", "le"} <= set(decisions[0].fused)
