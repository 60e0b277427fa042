"""load_: a model filled from a folder. All is read and checked before anything changes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch.hub import tqdm

from .._checkpoints import Checkpoint
from .._checks import PathName
from .._native import InvalidArgument, Unsupported
from .._quantized import Quantized, dequantize
from . import hugging_face
from .hugging_face import Target
from .layers import converted, oriented, quantized_weights, replaceable_weights, set_plain, set_quantized
from .quantizing import Model, check_call
from .stacking import stacked

_Place = tuple[Any, str]  # A module, and the name of its attribute.

# How the checkpoint's tool would quantize activations and attention's cache. The weights need none of it.
_OF_ACTIVATIONS = re.compile(
    r"(\.|_proj_)(input|output|activation|q|k|v|kv|prob)_(scale|global_scale|scale_ub|zero_point)$"
)


def load_(
    model: Model,
    folder: PathName,
    device: Any = None,
    *,
    strict: bool = True,
    progress: bool = True,
    **options: Any,
) -> Model:
    """Fills the model from a Hugging Face folder, in place, and returns it. Quantized weights stay quantized.

    Without a `device`, tensors stay where they are, and those on the meta device go to the CPU. Unless
    `strict`, the folder and the model may each have tensors that the other lacks. `options` are those of
    `jit`, for each quantized layer. If it fails, nothing changes.
    """
    check_call(model, options)
    slots = _slots_of(model)
    source = _Source(Checkpoint(folder), model, slots)
    ties: dict[object, list[_Slot]] = defaultdict(list)
    for slot in slots.values():
        ties[slot.place if type(slot.value) is Quantized else id(slot.value)].append(slot)
    absent = [tied[0] for tied in ties.values() if not any(slot.key in source.pieces for slot in tied)]
    if missing := [slot.key for slot in absent if strict or _is_meta(slot.value)]:
        raise InvalidArgument(f"the model has tensors that '{folder}' lacks: {_listed(missing)}")
    if strict and (unused := source.unused()):
        raise InvalidArgument(f"'{folder}' has tensors that the model lacks: {_listed(unused)}")

    changes = list(_computed_buffers(model))
    with tqdm(total=len(ties) or None, desc="Loading", unit=" tensors", disable=not progress) as bar:
        for tied in ties.values():
            changes += _read_tied(source, tied, device)
            bar.update(1)
    for change in changes:
        change.make(options)
    hugging_face.save_as_it_is(model)
    return model if device is None else model.to(device)  # type: ignore[attr-defined]


class _Slot(NamedTuple):
    key: str
    module: Any
    name: str
    value: Any

    @property
    def place(self) -> _Place:
        return self.module, self.name


class _Change(NamedTuple):
    slots: list[_Slot]  # They share the new value.
    value: Any
    keeps_ties: bool = True  # Whether they are all that shared the old one.

    def make(self, options: dict[str, Any]) -> None:
        _, module, name, old = self.slots[0]
        if type(self.value) is Quantized:
            set_quantized(module, name, self.value, options)
        elif self.keeps_ties and isinstance(old, torch.Tensor) and not old.is_meta:
            old.data = self.value  # An optimizer may hold it.
        else:
            is_buffer, learns = name in module._buffers, getattr(old, "requires_grad", False)
            new = self.value if is_buffer else torch.nn.Parameter(self.value, learns)
            for slot in self.slots:
                set_plain(slot.module, slot.name, new)


class _Source:
    """A checkpoint, by the model's keys."""

    def __init__(self, checkpoint: Checkpoint, model: Any, keys: Collection[str]) -> None:
        self._checkpoint, self._model = checkpoint, model
        renamed = hugging_face.renamer(model, keys)
        self.pieces: dict[str, dict[Target, str]] = {}
        self._others: list[str] = []
        for name in checkpoint.names:
            # A quantized weight's axes are known, whatever the rules would do to a plain one's.
            target = Target(name) if name in keys and checkpoint.is_quantized(name) else renamed(name)
            if target.key not in keys:
                self._others.append(name)
            elif (other := self.pieces.setdefault(target.key, {}).setdefault(target, name)) != name:
                raise InvalidArgument(f"'{other}' and '{name}' are both the model's '{target.key}'")

    def unused(self) -> list[str]:
        """Those that would have changed the model's results."""
        checkpoint = self._checkpoint
        # In a plain checkpoint, a tensor such as q_scale is a parameter like any other.
        is_quantized = any(map(checkpoint.is_quantized, checkpoint.names))

        def is_idle(name: str) -> bool:
            if hugging_face.is_ignored(self._model, name) or (is_quantized and _OF_ACTIVATIONS.search(name)):
                return True
            # GPTQ's tools give a bias of zeros to a layer that has none.
            return name.endswith(".bias") and not checkpoint.read(name).any()

        return [name for name in self._others if not is_idle(name)]

    def read(self, slot: _Slot) -> Any:
        """On the host, with its axes in the model's order."""
        pieces = self.pieces[slot.key]
        name = pieces.get(Target(slot.key))
        value = self._checkpoint.read(name) if name is not None else self._stack(slot, pieces)
        if type(value) is not Quantized:
            return value
        if value.ndim > 2 and not hasattr(slot.module, "is_transposed"):
            kind = type(slot.module).__name__
            raise Unsupported(
                f"'{slot.key}' is quantized, but a {kind} does not say which axis has the inputs"
            )
        return oriented(slot.module, value)

    def _stack(self, slot: _Slot, pieces: dict[Target, str]) -> Any:
        count, each = slot.value.shape[0], next(iter(pieces)).pieces
        experts = [
            [Target(slot.key, expert, piece, each) for piece in range(each)] for expert in range(count)
        ]
        if wrong := set(pieces).symmetric_difference(target for expert in experts for target in expert):
            number = min(target.expert or 0 for target in wrong)
            raise InvalidArgument(
                f"'{slot.key}' has {count} experts, but the folder's differ at number {number}"
            )
        try:
            return stacked(
                [[self._checkpoint.read(pieces[target]) for target in expert] for expert in experts]
            )
        except Unsupported as error:
            raise Unsupported(f"cannot stack the experts of '{slot.key}': {error}") from None


def _slots_of(model: Any) -> dict[str, _Slot]:
    """All that a checkpoint fills. A module that is in the model twice has two slots for each."""
    slots = {}
    for path, module in model.named_modules(remove_duplicate=False):
        tensors = module._parameters | module._buffers | quantized_weights(module)
        for name, value in tensors.items():
            if value is not None and name not in module._non_persistent_buffers_set:
                key = f"{path}.{name}".lstrip(".")
                slots[key] = _Slot(key, module, name, value)
    return slots


def _read_tied(source: _Source, tied: list[_Slot], device: Any) -> list[_Change]:
    """Slots that share a tensor go on doing so, unless the checkpoint has other values for them."""
    given: dict[_Place, tuple[_Slot, Any]] = {}
    for slot in tied:
        if slot.key in source.pieces:
            value = source.read(slot)
            other, known = given.setdefault(slot.place, (slot, value))
            if other is not slot and not _is_same(value, known):
                raise InvalidArgument(
                    f"'{other.key}' and '{slot.key}' differ in the folder, but belong to one module"
                )
    if not given:
        return []
    (_, first), *rest = given.values()
    # Each layer keeps a quantized weight of its own, since a shared one would have to be plain.
    apart = {slot.place: ([slot], x) for slot, x in rest if type(x) is Quantized or not _is_same(x, first)}
    changes = [*apart.values(), ([slot for slot in tied if slot.place not in apart], first)]
    return [_Change(slots, _fitted(slots, value, device), not apart) for slots, value in changes]


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is not type(b) or a.dtype != b.dtype or a.shape != b.shape:
        return False
    if type(a) is Quantized:
        a, b = dequantize(a), dequantize(b)
    return bool(a.flatten().view(torch.uint8).equal(b.flatten().view(torch.uint8)))  # NaN equals NaN.


def _fitted(slots: list[_Slot], value: Any, device: Any) -> Any:
    """In the model's type and place. It stays quantized if one layer holds it, and can take that."""
    key, module, name, old = slots[0]
    if tuple(value.shape) != tuple(old.shape):
        raise InvalidArgument(f"'{key}' has shape {list(value.shape)}, but the model's is {list(old.shape)}")
    if device is None:
        device = "cpu" if _is_meta(old) else old.device
    if type(value) is Quantized:
        if name in replaceable_weights(module) and all(slot.module is module for slot in slots):
            return converted(value, torch.device(device), old.dtype)
        value = dequantize(value)
    if not _converts(value, old.dtype):
        raise InvalidArgument(f"'{key}' is {value.dtype}, but the model's is {old.dtype}")
    return value.to(device, old.dtype)


def _converts(value: Any, dtype: Any) -> bool:
    """Only floats may be rounded. Integers in the place of floats would be codes without their scales."""
    if dtype.is_floating_point:
        return bool(value.dtype.is_floating_point)
    return _is_same(value.to(dtype).to(value.dtype), value)


def _computed_buffers(model: Any) -> Iterator[_Change]:
    """No checkpoint has these. They have no values on the meta device, and arbitrary ones after to_empty."""
    for path, module in model.named_modules():
        for name, old in module.named_buffers(recurse=False, remove_duplicate=False):
            if name not in module._non_persistent_buffers_set:
                continue
            slot = _Slot(f"{path}.{name}".lstrip("."), module, name, old)
            if (values := hugging_face.computed_buffer(model, path, name)) is not None:
                yield _Change([slot], values if old.is_meta else values.to(old.device))
            elif old.is_meta:
                raise InvalidArgument(
                    f"'{slot.key}' is on the meta device, and is never saved: give it values first"
                )


def _is_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.is_meta)


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if names[5:] else "")
