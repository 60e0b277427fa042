"""DTensors on two Gloo processes. The file is also the program that each of them runs."""

import os
import subprocess
import sys
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import fusemm
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="PyTorch was built without torch.distributed")


def test_two_ranks(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def mlp(x, gate, up, down, bias):
    return torch.tanh((F.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT + bias) + x


def reductions(x, w):
    h = x @ w.mT + torch.arange(w.shape[0])
    return h.sum(-1), h.mean(), h.amax(-1), h.logsumexp(-1), h.amin(0), h.argmax(-1), h.argmin(), h.var(-1)


def ties(x, w):
    """The first rank holds four of a row's seven maxima."""
    h = x @ w.mT - (x @ w.mT).detach() + (torch.arange(8) < 7)
    return h.amax(-1), h.max(-1).values, h.clamp(0, 1), h.clamp(x[:, :1] * 0, h.detach()), h.relu(), h**0


def masked_softmax(x, w):
    return (x @ w.mT).masked_fill(torch.arange(w.shape[0]) >= 3, -torch.inf).softmax(-1)


def by_head(x, w, turn):
    q = (x @ w.mT).unflatten(-1, (4, 2)).transpose(0, 1)
    return torch.cat((-q[..., 1:], q[..., :1]), -1) * turn


def loss(x, head, labels, **options):
    return F.cross_entropy(F.linear(x, head), labels, **options)


def log_probabilities(x, head, labels):
    whole = F.linear(x, head).log_softmax(-1)
    return whole.gather(-1, torch.stack((labels, labels // 2), -1)), whole[torch.arange(len(x)), labels - 1]


def plain_grouped(a, b, ends):
    """PyTorch has no grouped product in f64."""
    member = torch.bucketize(torch.arange(len(a)), ends, right=True)[:, None] == torch.arange(len(b))
    return torch.einsum("mg,mk,gkn->mn", member.to(a.dtype), a, b)


def experts(grouped, x, up, down, share, token, ends, inverse):
    gate, value = grouped(x[token], up.mT, ends).chunk(2, dim=-1)
    y = grouped(F.silu(gate) * value, down.mT, ends) * share[:, None]
    return y[inverse].view(len(x), -1, x.shape[1]).sum(dim=1)


def uses_of_rows(grouped, x, w, bias, ends):
    """None is zero where the product is, so each shows who owns the rows past the last end."""
    y = grouped(x, w.mT, ends) + bias + torch.arange(len(x))[:, None]
    return y.softmax(-1), y.mean(0), y[3:7], y.mT @ x, y.argmax(-1), y > 4


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.sizes = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name().startswith("_c10d_functional::all_"):
            self.names.append(operator.name().split("::")[1].removesuffix("_into_tensor"))
            self.sizes.append(args[0].numel())
        return operator(*args, **(kwargs or {}))


def main(store, rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)

    def placed(axis):
        return Replicate() if axis is None else Partial() if axis == "partial" else Shard(axis)

    def tensors(arguments):
        """Each is an index, or else a shape and the axis that it is split along."""
        whole, split = [], []
        for argument in arguments:
            is_index = isinstance(argument, torch.Tensor)
            tensor = argument if is_index else torch.randn(argument[0], dtype=torch.float64)
            part = distribute_tensor(tensor.clone(), mesh, [placed(None if is_index else argument[1])])
            whole.append(tensor.requires_grad_(not is_index))
            split.append(part.requires_grad_(not is_index))
        return whole, split

    def check(fn, arguments, axes, collectives=None, wrap=fusemm.jit, sizes=None):
        """`axes` has the results'. `sizes` has the elements that a rank sends, forward and then backward."""
        whole, split = tensors(arguments)
        with nullcontext() if collectives is None else Collectives() as made:
            got = wrap(fn)(*split)
        want = fn(*whole)
        got, want = (results if isinstance(results, tuple) else (results,) for results in (got, want))
        assert [result.placements[0] for result in got] == [placed(axis) for axis in axes]
        assert collectives is None or made.names == collectives, made.names
        got = tuple(result.full_tensor() for result in got)
        torch.testing.assert_close(got, want)
        with nullcontext() if sizes is None else made:
            for results in (got, want):
                sum((result * result).sum() for result in results).backward()
        assert sizes is None or made.sizes == sizes, made.sizes
        for part, tensor in zip(split, whole, strict=True):
            if tensor.requires_grad:
                assert part.grad.placements == part.placements
                torch.testing.assert_close(part.grad.full_tensor(), tensor.grad)

    def check_refused(fn, arguments, message):
        """On both ranks, or one would wait for the other."""
        with pytest.raises(fusemm.InvalidArgument, match=message):
            fusemm.jit(fn)(*tensors(arguments)[1])

    x, columns, rows = ((6, 4), None), ((8, 4), 0), ((4, 8), 1)
    check(lambda x, w, v: F.gelu(F.linear(x, w, v)), [x, columns, ((8,), None)], [1], [])
    check(mlp, [((2, 3, 4), None), columns, columns, rows, ((4,), None)], [None], ["all_reduce"])
    check(by_head, [x, columns, ((6, 2), None)], [0], [])
    check(reductions, [x, columns], [None, None, None, None, 0, None, None, None])
    check(ties, [x, columns], [None, None, 1, 1, 1, None])
    check(masked_softmax, [x, columns], [1], ["all_gather"] * 2)
    check(lambda x, w: F.layer_norm(x @ w.mT, (8,)), [x, columns], [1], ["all_gather"] * 2)
    check(lambda x, w: F.glu(x @ w.mT), [x, columns], [None], ["all_gather"])
    check(lambda x, w: (x @ w.mT).relu(), [((6, 4), 0), ((8, 4), None)], [0], [])
    check(lambda x, w: (x @ w.mT).relu(), [((6, 4), 0), columns], [1], ["all_gather"])
    check(lambda x, w: (x @ w.mT).relu(), [x, ((7, 4), 0)], [None])

    # A split vocabulary: a few numbers for each of the 6 rows cross, and then the 24 of x's gradient.
    head, labels = ((40, 4), 0), torch.tensor([0, 39, 19, 20, -100, 7])
    gathers, reduce = ["all_gather"] * 4, ["all_reduce"]
    check(loss, [x, head, labels], [None], gathers[:3] + reduce, sizes=[6, 6, 6, 24])
    smoothed = partial(loss, label_smoothing=0.1, reduction="none")
    check(smoothed, [x, head, labels], [None], gathers, sizes=[6, 6, 6, 6, 24])
    picks = [x, head, labels.clamp(min=0)]
    check(log_probabilities, picks, [None, None], gathers[:2] + reduce * 2, sizes=[6, 6, 6, 12, 24])
    check(F.nll_loss, [((6, 40), 1), labels], [None], reduce, sizes=[1])
    check_refused(loss, [x, head, labels.abs()], "index 100, which is out of range for a size of 40")
    check_refused(F.nll_loss, [((6, 40), 1), labels.clamp(min=-1)], "index -1, which is out of range")

    # Split experts: only the result crosses, and then the saved product and two gradients.
    order = torch.randperm(10)

    def layer(*ends, axis=0):
        weights = ((4, 6, 4), axis), ((4, 4, 3), axis)
        return [((5, 4), None), *weights, ((10,), None), order // 2, torch.tensor(ends), order.argsort()]

    plain, fused = partial(experts, plain_grouped), fusemm.jit(partial(experts, fusemm.grouped_mm))
    for ends in (2, 2, 5, 9), (0, 0, 3, 10), (4, 10, 10, 10):
        check(plain, layer(*ends), [None], reduce, lambda _: fused, sizes=[20, 60, 20, 10])
    check(plain, layer(2, 2, 5, 9, axis=None), [None], [], lambda _: fused, sizes=[])
    check_refused(fused, layer(2, 2, 5, 11), "ends a group at 11")
    check_refused(fused, layer(2, 1, 5, 9), "ends a group at 1,")
    check(
        partial(uses_of_rows, plain_grouped),
        [((10, 4), None), ((4, 6, 4), 0), ((6,), None), torch.tensor([1, 4, 4, 8])],
        ["partial", None, None, None, None, None],
        wrap=lambda _: fusemm.jit(partial(uses_of_rows, fusemm.grouped_mm)),
    )

    def compiled(fn):
        fused = fusemm.jit(fn)
        return torch.compile(lambda *args: fused(*args), fullgraph=True, backend="aot_eager")

    check(mlp, [x, columns, columns, rows, ((4,), None)], [None], wrap=compiled)

    # The ranks draw one mask however it is split, although their generators differ.
    masks = []
    for axis, wrap in (None, fusemm.jit), (0, fusemm.jit), (1, fusemm.jit), (1, compiled):
        ones = distribute_tensor(torch.ones(8, 8), mesh, [Replicate()]).requires_grad_()
        identity = distribute_tensor(torch.eye(8), mesh, [placed(axis)])
        torch.manual_seed(rank)
        result = wrap(lambda x, w: F.dropout(x @ w))(ones, identity)
        result.sum().backward()
        masks += [result.full_tensor(), ones.grad.full_tensor()]
    of_first_rank = distribute_tensor(masks[0].detach().clone(), mesh, [Replicate()]).to_local()
    assert of_first_rank.unique().tolist() == [0, 2] and all(map(of_first_rank.equal, masks))

    # The first rank's 257 would round in bf16, so the sums must travel wider.
    a = distribute_tensor(torch.tensor([[256, 1, -256, 2]], dtype=torch.bfloat16), mesh, [Shard(1)])
    ones = distribute_tensor(torch.ones(4, 1, dtype=torch.bfloat16), mesh, [Shard(0)])
    total = fusemm.matmul(a, ones).to_local()
    assert (total.dtype, total.item()) == (torch.bfloat16, 3)

    halves = DTensor.from_local(torch.tensor([1.0, -3.0])[rank : rank + 1], mesh, [Partial()])
    assert fusemm.abs(halves).to_local().item() == 2
    with pytest.raises(fusemm.InvalidArgument, match="'b' must be a DTensor"):
        fusemm.matmul(a, torch.ones(4, 1, dtype=torch.bfloat16))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
