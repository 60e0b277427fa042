"""DTensors on two Gloo processes. The file is also the program that each of them runs."""

import os
import subprocess
import sys
from contextlib import nullcontext
from datetime import timedelta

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


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name().startswith("_c10d_functional::all_"):
            self.names.append(operator.name().split("::")[1].removesuffix("_into_tensor"))
        return operator(*args, **(kwargs or {}))


def main(store, rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)

    def placed(axis):
        return Replicate() if axis is None else Shard(axis)

    def check(fn, arguments, axes, collectives=None, wrap=fusemm.jit):
        """`arguments` has the shape of each and the axis that it is split along; `axes` has the results'."""
        whole = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape, _ in arguments]
        split = [
            distribute_tensor(tensor.detach(), mesh, [placed(axis)]).requires_grad_()
            for tensor, (_, axis) in zip(whole, arguments, strict=True)
        ]
        with nullcontext() if collectives is None else Collectives() as made:
            got = wrap(fn)(*split)
        want = fn(*whole)
        got, want = (results if isinstance(results, tuple) else (results,) for results in (got, want))
        assert [result.placements[0] for result in got] == [placed(axis) for axis in axes]
        assert collectives is None or made.names == collectives, made.names
        got = tuple(result.full_tensor() for result in got)
        torch.testing.assert_close(got, want)
        for results in (got, want):
            sum(result.square().sum() for result in results).backward()
        for part, tensor in zip(split, whole, strict=True):
            assert part.grad.placements == part.placements
            torch.testing.assert_close(part.grad.full_tensor(), tensor.grad)

    x, columns, rows = ((6, 4), None), ((8, 4), 0), ((4, 8), 1)
    check(lambda x, w, v: F.gelu(F.linear(x, w, v)), [x, columns, ((8,), None)], [1], [])
    check(mlp, [((2, 3, 4), None), columns, columns, rows, ((4,), None)], [None], ["all_reduce"])
    check(by_head, [x, columns, ((6, 2), None)], [0], [])
    check(reductions, [x, columns], [None, None, None, None, 0, None, None, None])
    check(ties, [x, columns], [None, None, 1, 1, 1, None])
    check(masked_softmax, [x, columns], [1], ["all_gather"] * 3)
    check(lambda x, w: F.layer_norm(x @ w.mT, (8,)), [x, columns], [1], ["all_gather"] * 2)
    check(lambda x, w: F.glu(x @ w.mT), [x, columns], [None], ["all_gather"])
    check(lambda x, w: (x @ w.mT).relu(), [((6, 4), 0), ((8, 4), None)], [0], [])
    check(lambda x, w: (x @ w.mT).relu(), [((6, 4), 0), columns], [1], ["all_gather"])
    check(lambda x, w: (x @ w.mT).relu(), [x, ((7, 4), 0)], [None])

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
