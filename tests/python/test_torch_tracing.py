"""PyTorch code means under fusemm what it means in PyTorch, or is refused by name."""

import fusemm
import pytest
import torch
import torch.nn.functional as F
from fusemm import InvalidArgument, Unsupported
from harness import HOST


def updated(h, v, s):
    h = h * 2
    same = h
    h += v
    h.mul_(s).clamp_(max=4)
    F.relu(h, inplace=True)
    return same


def updated_through_a_view_of_nothing_else(h, v, s):
    flat = (h + 1).flatten()
    flat /= 4
    return flat


def updated_scalar(h, v, s):
    before = s
    s *= 2
    return h * s + before


# h is [2, 6, 8], v is [8] and s is a float.
MEANINGS = {
    "operators": lambda h, v, s: (-h + 1, 2 - h, v * h, 3 / (abs(h) + 1), h**2, 2**v, +h),
    "comparisons": lambda h, v, s: ((h > 0) & (v <= 1) | ~(h == v), (h != 0) ^ (s >= h)),
    "scalars": lambda h, v, s: (
        h * (1 - s) / s**2,
        torch.clamp(h, min=s),
        F.leaky_relu(h, s),
        h.add(v, alpha=s),
    ),
    "sizes": lambda h, v, s: h.reshape(h.size(0) * h.shape[1], h.numel() // 12) * h.dim() / len(h) + h.ndim,
    "integers": lambda h, v, s: (h[1], h[:, -1], h[..., 3], h[0, 1, 2]),
    "slices": lambda h, v, s: (h[:, 1:-1, ::3], h[..., 5:100], h[None, :, None, 2:], h[:, 4:2]),
    "unpacking": lambda h, v, s: [*h, *h.unbind(0), *h.split([3, 5], -1), *torch.chunk(h, 4, dim=1)],
    "layout": lambda h, v, s: (
        h.mT,
        h[0].T,
        h.permute(2, 0, 1),
        h.view(-1, 4),
        v.expand(3, -1),
        h.transpose(0, 1),
    ),
    "joins": lambda h, v, s: (torch.cat([h, h * 2], dim=1), torch.stack((v, v + 1), -1)),
    "max": lambda h, v, s: (h.max(), *h.max(1), torch.min(h, dim=-1, keepdim=True).indices, torch.max(h, v)),
    "statistics": lambda h, v, s: (h.var(-1), h.std((0, 1), correction=0), h.mean(), (h > 0).sum(1)),
    "norms": lambda h, v, s: (F.layer_norm(h, (8,), v, v), F.rms_norm(h, (8,), v, 1e-3), F.log_softmax(h, 1)),
    "products": lambda h, v, s: (F.linear(h, h[0], v[:6]), torch.bmm(h, h.mT), torch.linalg.matmul(h, v)),
    "addmm": lambda h, v, s: torch.addmm(v, h[0].T, h[1], beta=s, alpha=2),
    "casts": lambda h, v, s: (h.half(), h.to(torch.int32), h.to(h.device, torch.float64), (h > 0).type_as(v)),
    "python_types": lambda h, v, s: (h.to(float), h.to(int), h.to(h.device, torch.half, True)),
    "where_method": lambda h, v, s: (h.where(h > 0, v), (h > 0).where(v > 0, other=h < 0)),
    "promotion": lambda h, v, s: (h.half() + v.bfloat16(), h.long() * s, h.half() * v.sum(), h.int() / 2),
    "factories": lambda h, v, s: h + torch.arange(8, device=h.device) * torch.ones(6, 1, device=h.device),
    "fills": lambda h, v, s: (
        torch.full_like(h, s),
        h + h.new_zeros(8),
        h * torch.tensor(2.0),
        v.new_ones((2, 3)),
    ),
    "special": lambda h, v, s: (torch.special.erf(h), torch.special.expit(h), F.dropout(h, training=False)),
    "modules": lambda h, v, s: torch.nn.Sequential(torch.nn.GELU("tanh"), torch.nn.Softmax(-1))(h),
    "type_facts": lambda h, v, s: h.masked_fill(v > 0, torch.finfo(torch.float32).min).detach().contiguous(),
    "in_place": updated,
    "in_place_view": updated_through_a_view_of_nothing_else,
    "in_place_scalar": updated_scalar,
}


def arguments():
    return HOST.grid(2, 6, 8, step=0.5), HOST.grid(8), 0.25


@pytest.mark.parametrize("name", MEANINGS)
def test_meaning(name):
    HOST.check(MEANINGS[name], *arguments())


@pytest.mark.parametrize("name", MEANINGS)
def test_the_text_form_parses_back(name):
    h, v, s = arguments()
    text = fusemm.jit(MEANINGS[name]).text(h, v, s)
    assert fusemm.parse(text).text(h=h, v=v, s=s) == text


def without_floating_types(n, w, s):
    thirds = n / 3
    made = torch.ones(2), torch.full((2,), s), torch.tensor(0.1), torch.scalar_tensor(1)
    return thirds * w.double(), thirds, n * s, (n > 0).exp(), torch.where(n > 0, 0.1, s), n.float(), *made


@pytest.mark.parametrize("gradients", [False, True])
def test_the_default_dtype_is_followed(gradients):
    fused = fusemm.jit(without_floating_types)
    args = torch.arange(4), torch.ones(4, requires_grad=gradients), 0.1
    try:
        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float32):
            torch.set_default_dtype(dtype)
            error = 2 * torch.finfo(dtype).eps
            torch.testing.assert_close(fused(*args), without_floating_types(*args), rtol=error, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_tensor_copies_and_detaches():
    def fn(v):
        return torch.tensor(v).mul_(2) * torch.as_tensor(v) + v.to(v.dtype, False, True).add_(1)

    v = torch.arange(3.0, requires_grad=True)
    assert torch.autograd.grad(fusemm.jit(fn)(v).sum(), v)[0].tolist() == [1, 3, 5]


OUTSIDE = torch.ones(8)


def changes_a_reshaped_value(h, v, s):
    doubled = h * 2
    flat = doubled.reshape(-1)
    doubled.relu_()
    return flat


REFUSALS = [
    (lambda h, v, s: h if h.sum() > 0 else -h, Unsupported, "control flow.*where"),
    (lambda h, v, s: h * v.sum().item(), Unsupported, r"item\(\)"),
    (lambda h, v, s: h * OUTSIDE[0].item(), Unsupported, r"item\(\).*contents"),
    (lambda h, v, s: h + torch.randn(8), Unsupported, "randn"),
    (lambda h, v, s: torch.sort(h), Unsupported, "sort"),
    (lambda h, v, s: h.cumprod(0), Unsupported, "cumprod"),
    (lambda h, v, s: h % 2, Unsupported, "'%' takes integers"),
    (lambda h, v, s: h.real, Unsupported, "real"),
    (lambda h, v, s: torch.equal(h, h), Unsupported, "equal"),
    (lambda h, v, s: F.alpha_dropout(h), Unsupported, "alpha_dropout"),
    (lambda h, v, s: torch.div(h, 2, rounding_mode="floor"), Unsupported, "'//' takes integers"),
    (lambda h, v, s: h.sum(1, sideways=True), TypeError, "sideways"),
    (lambda h, v, s: torch.exp(h, out=h), Unsupported, "out="),
    (lambda h, v, s: h.to("meta"), Unsupported, "device meta"),
    (lambda h, v, s: h.to(torch.complex64), Unsupported, "complex64"),
    (lambda h, v, s: h[h > 0], Unsupported, "mask"),
    (lambda h, v, s: h[[0.5, 1]], Unsupported, "indexing by"),
    (lambda h, v, s: h[0, 0, 0, 0], InvalidArgument, "rank 3"),
    (lambda h, v, s: h.sum(3), InvalidArgument, "3"),
    (lambda h, v, s: h.size(3), IndexError, "out of range"),
    (lambda h, v, s: h.reshape(5, -1), InvalidArgument, "5"),
    (lambda h, v, s: (v * 1).add_(h), InvalidArgument, "in-place add.*shape"),
    (lambda h, v, s: h.int().mul_(0.5), InvalidArgument, "in-place mul"),
    (lambda h, v, s: (h * 1).unsqueeze_(0), Unsupported, "unsqueeze_"),
    (changes_a_reshaped_value, Unsupported, "in-place relu.*shared"),
    (lambda h, v, s: None, InvalidArgument, "returned None"),
    (lambda h, v, s: (h, {h}), InvalidArgument, "returned a set"),
    (lambda h, v, s: (), InvalidArgument, "at least one tensor"),
]


@pytest.mark.parametrize("fn, error, message", REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refusal(fn, error, message):
    with pytest.raises(error, match=message):
        fusemm.jit(fn)(*arguments())


def test_a_failed_trace_leaves_pytorch_as_it_was():
    with pytest.raises(ZeroDivisionError):
        fusemm.jit(lambda v: 1 / 0)(OUTSIDE)
    assert torch.arange(3).tolist() == [0, 1, 2]
    assert fusemm.matmul(OUTSIDE, OUTSIDE).item() == 8
