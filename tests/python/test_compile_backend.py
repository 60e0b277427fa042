"""torch.compile(backend="fusemm"): what it takes, and that nothing else changes. tests/models has models."""

import copy
import json
import math

import fusemm
import fusemm.torch
import pytest
import torch
import torch.nn.functional as F
from fusemm._program import Program
from fusemm._pytorch import operator
from fusemm._pytorch.inductor import objections
from harness import needs_gpu
from rewriting import rewritten
from torch import nn
from torch.utils.checkpoint import checkpoint


@pytest.fixture(autouse=True)
def whatever_the_time(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(objections, "_MARGIN", math.inf)


def programs_of(decisions):
    assert all(decision.program for decision in decisions), "\n".join(map(str, decisions))
    return list(dict.fromkeys(decision.program for decision in decisions))


def heads(h):
    return h.unflatten(-1, (-1, 32)).transpose(1, 2)


def rotated(h, angles):
    return h * angles.cos() + torch.cat((-h[..., 16:], h[..., :16]), -1) * angles.sin()


def through_a_sort(x, w, v, r):
    h = x @ w
    return h.sort().values + h


def overwritten_later(x, w, v, r):
    h = x @ w + r
    r.mul_(2)
    return h, h.view(2, -1)


def overwritten_between(x, w, v, r):
    before = r * 2
    r.cumsum_(-1)
    return x @ w + before + r


def seen_through_a_view(x, w, v, r):
    h = x @ w
    part = h[0]
    h.relu_()
    return part + 1, h


def in_place(x, w, v, r):
    h = x @ w
    h += v
    return F.relu(h.masked_fill_(r > 0, 2), True)


def updates_an_input(x, w, v, r):
    r.add_(x @ w)
    return r @ w.T


def without_gradients_for_a_while(x, w, v, r):
    h = x @ w
    with torch.no_grad():
        scale = h.abs().amax()
    return h / scale


# Each takes x [2, 6, 8], w [8, 192], v [192] and r [2, 6, 192]. Then come the operations that follow each
# product of Dynamo's graph in its region.
LAYERS = {
    "gelu": (lambda x, w, v, r: F.gelu(F.linear(x, w.T, v)), ["gelu"]),
    "gated": (lambda x, w, v, r: (x @ w[:, :96]).relu() * (x @ w[:, 96:]), ["relu mul", "mul"]),
    "halves": (lambda x, w, v, r: torch.mul(*(x @ w).chunk(2, -1)), ["mul"]),
    "rope": (lambda x, w, v, r: rotated(heads(x @ w), r[0, :, :32]), ["mul neg cat mul add"]),
    "permuted_store": (lambda x, w, v, r: heads(x @ w + v).contiguous(), ["add contiguous"]),
    "views_only": (lambda x, w, v, r: [heads(part) for part in (x @ w).split(64, -1)], [""]),
    "norms": (lambda x, w, v, r: F.layer_norm(F.rms_norm(x, (8,)) @ w + r, (192,), v), ["add layer_norm"]),
    "chain": (lambda x, w, v, r: (x @ w).softmax(-1) @ w.T + x, ["softmax", "add"]),
    "search": (lambda x, w, v, r: (x @ w + r / 64 + v / 4096).topk(1).values, ["add add topk"]),
    "masked": (
        lambda x, w, v, r: (x @ w).masked_fill(r > 0, -torch.inf).where(r < 1, r),
        ["masked_fill where"],
    ),
    "outer": (lambda x, w, v, r: (x[..., :1] @ w[:1]).cos(), ["cos"]),
    "unknown": (through_a_sort, [""]),
    "widened_for_another": (lambda x, w, v, r: (x @ w).double().cumsum(0), [""]),
    "integer_cast": (lambda x, w, v, r: (x @ w * 100).int().to(torch.int8), ["mul"]),
    "overwritten_later": (overwritten_later, ["add"]),
    "overwritten_between": (overwritten_between, ["add add"]),
    "seen_through_a_view": (seen_through_a_view, [""]),
    "in_place": (in_place, ["iadd masked_fill_ relu"]),
    "updates_an_input": (updates_an_input, ["add_", ""]),
    "without_gradients": (without_gradients_for_a_while, [""]),
}


def layer_inputs(target):
    return [target.grid(*shape, step=0.5) for shape in ((2, 6, 8), (8, 192), (192,), (2, 6, 192))]


@pytest.mark.parametrize("name", LAYERS)
def test_what_follows_a_product_in_its_region(target, name):
    (layer, fused), ours, decisions = LAYERS[name], layer_inputs(target), []
    theirs = [arg.clone() for arg in ours]
    got = rewritten(layer, decisions, target.options)(*ours)
    torch.testing.assert_close((got, ours), (layer(*theirs), theirs), check_stride=True)
    assert programs_of(decisions) and [" ".join(decision.fused) for decision in decisions] == fused


@pytest.mark.parametrize("is_early", [True, False], ids=["dynamo", "inductor"])
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "integer_cast"])
def test_gradients_are_eager_s(name, is_early):
    x, w, v, r = (torch.randn(shape) for shape in ((2, 6, 8), (8, 192), (192,), (2, 6, 192)))
    if name == "updates_an_input":  # Its results are in the hundreds, so sin needs their sums to be exact.
        x, w, r = ((tensor * 16).round() / 16 for tensor in (x, w, r))
    layer, decisions = LAYERS[name][0], []

    def gradients(fn):
        leaves = [x.clone().requires_grad_(), w.clone().requires_grad_()]
        results = torch.utils._pytree.tree_leaves(fn(*leaves, v, r.clone()))
        return torch.autograd.grad(sum(h.nan_to_num(0, 0, 0).sin().sum() for h in results), leaves)

    got = gradients(rewritten(layer, decisions, is_early=is_early))
    torch.testing.assert_close(got, gradients(layer), rtol=1e-3, atol=1e-3)
    assert programs_of(decisions) or name == "outer"


def changed_without_gradients(x, w, b):
    h = x @ w
    with torch.no_grad():
        h += b @ w
    return h * x


def clamped_after_its_loss(x, w, b):
    h = x @ w
    loss = h.square().mean()
    w.data.clamp_(-0.1, 0.1)
    return loss, h


def cleared_after_its_use(x, w, b):
    total = (x @ w + b).sigmoid().sum()
    b.data.zero_()
    return total


def statistics_updated_later(x, w, b):
    mean = b[0]
    total = (x @ w + mean).sigmoid().sum()
    return total, F.batch_norm(x, mean, b[1].abs(), training=True)


def accumulated_statistics(x, w, b):
    b.add_(x.detach() @ w.detach())
    return x + b


def position_changed(x, w, b):
    position = torch.arange(1)
    position[0] = 2
    return (x @ w) * (position + b.argsort())


def laid_out_by_an_idle_mask(x, w, b):
    values, picks = (x @ w).topk(8)
    return b.T.contiguous().T.masked_fill(picks >= 8, 0).view(-1), values


def sign_of_nan(x, w, b):
    return (x @ w).masked_fill(b > 0, torch.nan).sign()


@pytest.mark.parametrize(
    "layer",
    [
        changed_without_gradients,
        clamped_after_its_loss,
        cleared_after_its_use,
        statistics_updated_later,
        accumulated_statistics,
        position_changed,
        laid_out_by_an_idle_mask,
        sign_of_nan,
    ],
)
def test_hidden_effects_are_eager_s(layer):
    def outcome(fn):
        torch.manual_seed(0)
        x, w, b = (
            torch.randn(6, 8, requires_grad=True),
            torch.randn(8, 8, requires_grad=True),
            torch.randn(6, 8),
        )
        results = torch.utils._pytree.tree_leaves(fn(x, w, b))
        sum(result.sin().sum() for result in results).backward()
        # Eager's own gradient of x reads the clamped weight.
        return results, w, b, w.grad, None if layer is clamped_after_its_loss else x.grad

    decisions = []
    torch.testing.assert_close(outcome(rewritten(layer, decisions)), outcome(layer), rtol=1e-4, atol=1e-4)
    assert programs_of(decisions)


class Layer(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out, self.up, self.down = (nn.Linear(width, width) for _ in range(6))

    def forward(self, x, cache=None):
        y = self.first_norm(x)
        q, k, v = heads(self.q(y)), heads(self.k(y)), heads(self.v(y))
        if cache is not None:
            keys, values, count = cache
            position = torch.arange(x.shape[1], device=x.device) + count
            count.add_(x.shape[1])
            k, v = keys.index_copy_(2, position, k), values.index_copy_(2, position, v)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class Model(nn.Module):
    def __init__(self, wrap=lambda layer, *args: layer(*args)):
        super().__init__()
        self.layers, self.head, self.wrap = nn.ModuleList([Layer(), Layer()]), nn.Linear(64, 300), wrap

    def forward(self, x, labels=None, caches=(None, None)):
        for layer, cache in zip(self.layers, caches, strict=True):
            x = self.wrap(layer, x, cache)
        logits = self.head(x)
        if labels is None:
            return logits
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()), logits


def batch(device="cpu", shape=(2, 5)):
    return torch.randn(*shape, 64, device=device), torch.randint(300, shape, device=device)


def trained(model, forward, inputs):
    loss, logits = forward(*inputs)
    return loss, logits, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("tokens", [1, 3])
def test_all_between_two_attentions_is_one_region_with_its_caches(target, tokens):
    model, decisions = Model().to(target.device), []
    x, _ = batch(target.device, (2, tokens))
    cache = *torch.randn(2, 2, 2, 8, 32, device=target.device), torch.tensor(2, device=target.device)
    ours, theirs = ([[part.clone() for part in cache] for _ in range(2)] for _ in range(2))
    compiled = rewritten(model, decisions, target.options)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close((compiled(x, caches=ours), ours), (model(x, caches=theirs), theirs))
    assert [program.count("update(") for program in programs_of(decisions)] == [2, 2, 0]
    assert "left scaled_dot_product_attention: it is not in the language" in str(decisions[0])


def test_training_lists_the_products_of_both_passes(target):
    model, inputs, decisions = Model().to(target.device), batch(target.device), []
    got = trained(model, rewritten(model, decisions, target.options), inputs)
    torch.testing.assert_close(got, trained(model, model, inputs))
    assert len(programs_of(decisions)) == 6 and len(decisions) == 3 * 13


def test_products_under_a_checkpoint_are_taken_from_inductor_s_graphs():
    model, inputs, decisions = Model(lambda *call: checkpoint(*call, use_reentrant=False)), batch(), []
    got = trained(model, rewritten(model, decisions), inputs)
    torch.testing.assert_close(got, trained(model, model, inputs))
    assert programs_of(decisions) and len(decisions) > 3 * 13


def test_autocast_gives_eager_s_types(target):
    model, inputs, decisions = Model().to(target.device), batch(target.device), []
    with torch.autocast(target.device, torch.bfloat16):
        got, wanted = (
            trained(model, fn, inputs) for fn in (rewritten(model, decisions, target.options), model)
        )
    torch.testing.assert_close(got, wanted, rtol=0.05, atol=0.05)
    assert len(programs_of(decisions)) == 6


def test_logits_beside_a_loss_are_stored_once_and_get_no_gradient_of_zeros():
    model, (x, labels), sizes = Model().bfloat16(), batch(), []
    compiled = rewritten(model, [])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t) or t, lambda t: t):
        loss, logits = compiled(x.bfloat16(), labels)
    assert [t.data_ptr() for t in sizes if t.numel() == logits.numel()] == [logits.data_ptr()]
    seen = []
    loss.grad_fn.register_prehook(seen.extend)
    loss.backward(retain_graph=True)
    assert [gradient.dim() for gradient in seen if gradient is not None] == [0]

    wide = copy.deepcopy(model).float()
    wide_loss, wide_logits = wide(x.bfloat16().float(), labels)
    got = torch.autograd.grad(loss + logits.float().sin().mean(), model.head.weight)[0]
    wanted = torch.autograd.grad(wide_loss + wide_logits.sin().mean(), wide.head.weight)[0]
    assert (got - wanted).norm() < 0.02 * wanted.norm()


def test_dropout_draws_anew_and_its_backward_pass_finds_the_mask():
    x, decisions = torch.ones(32, 32, requires_grad=True), []
    compiled = rewritten(lambda x, w: F.dropout(x @ w, 0.5), decisions)
    first, second = compiled(x, torch.eye(32)), compiled(x, torch.eye(32))
    assert decisions[0].fused == ("dropout",) and first.unique().tolist() == [0, 2]
    assert not first.equal(second) and torch.autograd.grad(first.sum(), x)[0].equal(first)


def test_a_new_size_runs_from_text_that_any_process_could_read(monkeypatch):
    model, decisions, descriptions = Model(), [], set()
    compiled, read = rewritten(model, decisions, dynamic=True), operator.read
    monkeypatch.setattr(operator, "read", lambda text: descriptions.add(text) or read(text))
    trained(model, compiled, batch(shape=(3, 5)))
    monkeypatch.setattr("fusemm._tracing.trace.Tracing.run", None)
    with torch.compiler.set_stance("fail_on_recompile"):
        for inputs in batch(shape=(2, 7)), batch(shape=(4, 70)):
            torch.testing.assert_close(trained(model, compiled, inputs), trained(model, model, inputs))
    assert len(programs_of(decisions)) == 6 and all("text" in json.loads(text) for text in descriptions)


def experts(x, router, up, chosen=2):
    """With the guards that transformers has for experts on other ranks."""
    shares, picks = F.linear(x, router).softmax(-1).topk(chosen)
    picks, order = torch.sort(picks.reshape(-1))
    ends = torch.histc(picks.float(), len(up), 0, len(up) - 1).cumsum(0, dtype=torch.int32)
    is_foreign = (picks >= len(up)).unsqueeze(-1)
    picks.clamp_(max=len(up) - 1)
    rows = x[order // chosen].masked_fill_(is_foreign, 0)
    rows = torch._grouped_mm(rows, up.mT, ends).masked_fill(is_foreign, 0)
    return (rows[order.argsort()].view(len(x), chosen, -1) * shares[..., None]).sum(1), picks


@pytest.mark.parametrize(("routes", "is_guarded"), [(4, False), (6, True)])
def test_experts_lose_their_guards_only_if_no_pick_can_need_them(routes, is_guarded):
    x, up, decisions = torch.randn(12, 16).bfloat16(), torch.randn(4, 16, 16).bfloat16(), []
    x[:, :routes] = torch.stack([torch.randperm(routes) for _ in x])
    router = torch.eye(routes, 16).bfloat16()
    got = rewritten(experts, decisions)(x, router, up)
    torch.testing.assert_close(got, experts(x, router, up), rtol=0.05, atol=0.1)
    assert ("masked_fill" in programs_of(decisions)[1]) == is_guarded


@pytest.mark.parametrize("dynamic", [False, True])
def test_quantized_layers_join_their_regions(dynamic):
    model, (x, labels), decisions = fusemm.torch.quantize_(Model(), "int8", "row"), batch(), []
    compiled = rewritten(model, decisions, dynamic=dynamic)
    got, wanted = (torch.autograd.grad(fn(x.requires_grad_(), labels)[0], x) for fn in (compiled, model))
    torch.testing.assert_close(got, wanted)
    assert len(programs_of(decisions)) == 6 and decisions[0].product.startswith("linear float32")


def square_mlp(x):
    return F.linear(F.gelu(F.linear(x, x)), x)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_fp8_trains_an_unchanged_model(device):
    model = nn.Sequential(nn.Linear(4096, 4096), nn.GELU(), nn.Linear(4096, 4096)).to(device, torch.bfloat16)
    x, upstream = torch.randn(2, 4096, 4096, device=device, dtype=torch.bfloat16)
    compiled = torch.compile(model, backend="fusemm", options={"precision": "fp8"})
    got, wanted = (torch.autograd.grad(fn(x), model[0].weight, upstream)[0] for fn in (compiled, model))
    error = (got - wanted).norm() / wanted.norm()
    assert error < 0.1 and (error > 0.02) == (torch.cuda.get_device_capability() == (9, 0))


def test_fp8_reaches_both_passes():
    x, plans = torch.empty(4096, 4096, dtype=torch.bfloat16, requires_grad=True), []

    def plan(program, operands):
        call, compiled = program.bind(operands, runs=False)
        plans.append(str(call.plan(compiled.specialization, compiled.labels, ())))
        return compiled.allocate()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "run", plan)
        result = rewritten(square_mlp, [], {"backend": "model", "precision": "fp8"})(x)
        result.backward(torch.empty_like(result))
    assert ["(e4m3) times" in plan for plan in plans] == [True, True]


def test_a_row_has_the_same_bits_in_any_batch(target):
    model = nn.Sequential(nn.LayerNorm(600), nn.Linear(600, 70), nn.GELU(), nn.Linear(70, 9)).to(
        target.device
    )
    x = torch.randn(40, 600, device=target.device)
    compiled = rewritten(model, [], target.options | {"batch_invariant": True}, dynamic=False)
    with torch.no_grad():
        assert compiled(x[:1]).equal(compiled(x)[:1])


def test_a_slower_region_stays_with_inductor(monkeypatch):
    monkeypatch.setattr(objections, "_MARGIN", 0.01)
    x, decisions = torch.randn(8, 8), []
    assert rewritten(lambda x: (x @ x).relu(), decisions)(x).equal((x @ x).relu())
    (decision,) = decisions
    assert decision.program is None and "and Inductor with the vendor's products" in str(decision)


def test_attention_is_left_for_inductor_to_see_whole():
    q, decisions = torch.randn(2, 2, 6, 8), []

    def attention(q):
        return (q @ q.mT).softmax(-1) @ q

    torch.testing.assert_close(rewritten(attention, decisions)(q), attention(q))
    assert [decision.product.split()[0] for decision in decisions] == ["bmm", "bmm"]


def test_a_strategy_that_cannot_run_does_not_fall_back_to_inductor():
    options = {"backend": "model", "strategy": "residue_first"}
    with pytest.raises(fusemm.Unsupported, match="residue_first takes f16"):
        rewritten(lambda a: (a @ a).relu(), [], options)(torch.eye(8))


def test_activations_that_inductor_takes_apart_are_put_together_again():
    def layer(x, w, v):
        return F.gelu(x @ w), F.silu(x @ v)

    args, decisions = [torch.randn(8, 8, dtype=torch.bfloat16) for _ in range(3)], []
    got = rewritten(layer, decisions, is_early=False)(*args)
    torch.testing.assert_close(got, fusemm.jit(layer)(*args), rtol=2**-7, atol=0)
    assert ["erfc(" in decisions[0].program, "cast(" in decisions[0].program] == [True, False]


@pytest.mark.parametrize("is_early", [True, False])
def test_a_backward_pass_meets_the_values_that_the_forward_pass_reduced(is_early):
    x, w = (10 * torch.randn(shape, dtype=torch.bfloat16) for shape in ((16, 8), (8, 24)))
    shift, decisions = torch.zeros(16, 1, requires_grad=True), []
    compiled = rewritten(lambda x, w, shift: 2 * (x @ w + shift).softmax(-1), decisions, is_early=is_early)
    compiled(x, w, shift).sum().backward()
    assert {"softmax", "div"} & set(decisions[0].fused)
    torch.testing.assert_close(shift.grad, torch.zeros(16, 1))


def test_a_weight_at_an_odd_address_is_copied():
    weight = torch.frombuffer(bytearray(257), dtype=torch.float32, offset=1).view(8, 8).copy_(torch.eye(8))
    x = torch.randn(8, 8)
    with pytest.warns(UserWarning, match="clone such weights"):
        assert torch.equal(rewritten(lambda x, w: x @ w, [])(x, weight), x)


def test_a_product_outside_the_language_is_listed_with_the_reason():
    a, decisions = torch.randint(9, (20, 24)), []
    assert torch.equal(rewritten(lambda a: a @ a.T, decisions)(a), a @ a.T)
    (decision,) = decisions
    assert str(decision).startswith(
        "mm int64 [20, 24] @ [24, 20]: not taken\n    left mm: the language refuses"
    )


def test_inductor_s_code_calls_a_bound_launch(target, monkeypatch):
    def step(x, w, cache, position):
        cache.index_copy_(0, position, x @ w)
        return (cache @ w).relu()

    x, w, cache = (target.grid(*shape) for shape in ((1, 32), (32, 32), (4, 32)))
    position, decisions = torch.tensor([2], device=target.device), []
    options = {"report": decisions.append, "size_asserts": True, **target.options}
    compiled = torch.compile(step, backend="fusemm", options=options)
    compiled(x, w, cache.clone(), position)
    monkeypatch.setattr(operator, "read", None)
    assert compiled(2 * x, w, cache.clone(), position).equal(step(2 * x, w, cache, position))
    assert [decision.fused for decision in decisions] == [("index_copy_",), ("relu",)]

    monkeypatch.undo()
    if target.device == "cpu":
        odd = torch.frombuffer(bytearray(4097), dtype=torch.float32, offset=1).view(32, 32).copy_(w)
        with pytest.warns(UserWarning, match="clone such weights"):
            assert compiled(x, odd, cache.clone(), position).equal(step(x, w, cache, position))


@pytest.mark.parametrize("options", [{"precison": "tf32"}, {"report": True}, {"config": fusemm.Config()}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(Exception, match=f"InvalidArgument: .*{next(iter(options))}"):
        torch.compile(lambda a: a @ a, backend="fusemm", options=options)(torch.eye(2))


@pytest.mark.parametrize("is_early", [True, False])
def test_a_comparison_rounds_its_number_as_pytorch_does(is_early):
    def layer(x, mask):
        h = x @ x
        return h.masked_fill(mask == -1e4, 0) + (mask <= -1e4) * h * h + (h.masked_fill(mask < 0, 0.1) == 0.1)

    x, mask = torch.ones(4, 4, dtype=torch.bfloat16), torch.eye(4, dtype=torch.bfloat16) * -1e4
    decisions = []
    assert torch.equal(rewritten(layer, decisions, is_early=is_early)(x, mask), layer(x, mask))
    assert {"eq", "masked_fill"} & set(decisions[0].fused)
