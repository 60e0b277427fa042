"""One run of a function on stand-ins: its operands, and the operations on them."""

from __future__ import annotations

import itertools
import operator
import weakref
from abc import ABCMeta
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

from .. import _native
from .._kinds import HELD, KINDS, is_array, is_dtype, name_of_dtype
from .._native import Error, InvalidArgument, Unsupported, Value
from .._program import TensorType, declare
from .outline import Context, TensorOutline, outline_of_tensor
from .proxy import Memory, Proxy, StandIn, view_after
from .reads import UNKNOWN, Follower, Observer, Reads

# In eager code, these return their first operand itself if they have nothing to do.
CONVERSIONS = frozenset(
    "contiguous pos positive cast type type_as float double half bfloat16 bool int long".split()  # noqa: SIM905
)
# These always return a view of it.
_SURE_VIEWS = frozenset(
    """T mT t matrix_transpose transpose swapaxes swapdims permute movedim moveaxis view view_as unflatten
    squeeze unsqueeze expand expand_as broadcast_to slice select narrow chunk split split_with_sizes
    tensor_split unbind detach diagonal atleast_1d atleast_2d atleast_3d""".split()  # noqa: SIM905
)
# These may return its very memory.
VIEWS = CONVERSIONS | _SURE_VIEWS | {"reshape", "reshape_as", "flatten", "ravel"}
# These mean the same, and are as fast, whether a number is a constant or a run-time scalar.
_TAKE_SCALARS = frozenset(
    """add sub subtract mul multiply div divide true_divide lt le gt ge clamp clip clamp_min clamp_max maximum
    minimum where masked_fill full full_like leaky_relu""".split()  # noqa: SIM905
)
# The floats of these choose a formula or a shape, or are checked, and so are never run-time scalars.
_TAKE_CONSTANTS = frozenset(
    """celu softshrink logit smooth_l1_loss huber_loss norm vector_norm linalg_norm matrix_norm normalize dist
    pairwise_distance cdist arange cross_entropy""".split()  # noqa: SIM905
)

# Each float that an operation got, with the operation's name. None for one that became a run-time scalar.
Numbers = Sequence[tuple[str, float | None]]

ACTIVE: ContextVar[Tracer | None] = ContextVar("fusemm's tracer", default=None)

# Among a trace's captured operands, it keeps the place of the seed that each call draws.
SEED = object()


class Restart(BaseException):
    """The function asks something of a stand-in that only the argument can answer."""


def leaves_of(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield from leaves_of(value) if isinstance(value, list | tuple) else (value,)


class Tracer(Observer):
    """Subclasses speak for a library. The function gets stand-ins, and `enter` finds their proxies."""

    follows_numpy = False

    def __init__(
        self, builder: _native.Builder, context: Context, roots: tuple[object, ...], earlier: Numbers
    ) -> None:
        """`earlier` are the numbers of the last trace for such arguments."""
        self.library, self.gpu, self.settings = context
        self.builder = builder
        self.reads = Reads(self, roots)
        self.follower = Follower(self.reads)
        self.operands: dict[str, TensorType | None] = {}
        self.memories: list[Memory] = []  # Of the operands.
        self.numbers: list[tuple[str, float | None]] = []
        self.needs_seed = False
        self.wanted_as_they_are: set[int] = set()  # Positions of arguments.
        self.copied_containers: set[int] = set()  # The ids of the function's own copies of arguments.
        self._earlier = earlier
        self._arguments: dict[int, tuple[int, type]] = {}  # The position and class, by a stand-in's id.
        self._captured: dict[int, Proxy] = {}
        self._proxies: list[weakref.ref[Proxy]] = []

    # What libraries differ in

    def _new_proxy(self, value: Value) -> Proxy:
        raise NotImplementedError

    def interception(self) -> AbstractContextManager[object]:
        """Catches the library's calls while the function runs."""
        return nullcontext()

    def stand_in_of(self, proxy: Proxy, kind: type | None = None) -> Any:
        """`kind` is the class of the argument that it is for."""
        return proxy

    def proxy_of(self, stand_in: Any) -> Proxy:
        assert isinstance(stand_in, Proxy)
        return stand_in

    def is_stand_in(self, value: object) -> bool:
        return issubclass(type(value), StandIn)

    def _made_inside(self, array: Any) -> Proxy:
        """For an array that has no place outside the function."""
        raise Unsupported(
            f"a {type(array).__name__} of shape {list(array.shape)} was made or found in a way that cannot "
            "be followed: pass it as an argument"
        )

    def can_capture_argument(self, kind: type) -> bool:
        """Whether every use of such an argument is seen even if the function gets no stand-in for it."""
        return kind in HELD or KINDS.get(kind) is float

    def has_stand_in_for(self, kind: type) -> bool:
        return True

    def check_overwrite(self, name: str, proxy: Proxy) -> None:
        if not self.library.is_mutable:
            raise InvalidArgument(f"{name} cannot work in place: {self.library.name}'s arrays are immutable")

    # Operands

    def proxy(self, value: Value) -> Proxy:
        proxy = self._new_proxy(value)
        self._proxies.append(weakref.ref(proxy))
        return proxy

    def operand(self, name: str, outline: TensorOutline | None) -> Proxy:
        """Adds one to the program. Without an outline it is a run-time scalar."""
        name = name or "operand"
        while name in self.operands:
            name += "_"
        self.operands[name] = None if outline is None else outline.type
        try:
            proxy = self.proxy(declare(self.builder, name, self.operands[name]))
        except InvalidArgument as error:
            raise InvalidArgument(f"argument '{name}' cannot be taken: {error}") from None
        proxy._is_operand = True
        proxy._memory.original = proxy._value
        self.memories.append(proxy._memory)
        proxy._requires_grad = outline is not None and outline.requires_grad
        return proxy

    def argument(self, position: int, proxy: Proxy, kind: type) -> Any:
        """The stand-in for an argument of this class."""
        if proxy._value.is_weak:
            proxy._scalars = frozenset([position])
        stand_in = self.stand_in_of(proxy, kind)
        self._arguments[id(stand_in)] = position, kind
        return stand_in

    def outline_of(self, name: str, array: Any) -> TensorOutline:
        try:
            return outline_of_tensor(array, self.library)
        except Error as error:
            raise type(error)(f"'{name}' {error}") from None

    def capture(self, array: Any) -> Proxy:
        """A tensor that the function has reached by itself becomes an operand too."""
        place = self.reads.arrays.capture(array)
        if place is None:
            return self._made_inside(array)
        if id(array) not in self._captured:
            self._captured[id(array)] = self.operand(place.name, self.outline_of(place.name, array))
            self.reads.as_operand(place)
        return self._captured[id(array)]

    def seed(self) -> Proxy:
        """The operand that all the function's dropouts share."""
        if not self.needs_seed:
            self.needs_seed = True
            outline = TensorOutline(self.library.array_class, "int64", (), requires_grad=False)
            self._captured[id(SEED)] = self.operand("seed", outline)
            self.reads.hold_operand(SEED)
        return self._captured[id(SEED)]

    def keep_apart_from_updates(self) -> None:
        """Makes operands of the arrays that NumPy has read itself, so that calls check them for overlaps."""
        for place in self.reads.arrays.read_unseen():
            if self.capture(place.value)._memory.is_updated:
                raise Unsupported(
                    f"the function updates {place.name}, and NumPy reads it too: pass it as an argument"
                )

    def _number(self, name: str, number: float) -> object:
        """A float that has changed since the last trace becomes a run-time scalar, to save compiles."""
        index = len(self.numbers)
        was_for, was = self._earlier[index] if index < len(self._earlier) else ("", None)
        varies = name in _TAKE_SCALARS and was_for == name and was != number
        self.numbers.append((name, None if varies else number))
        if not varies:
            return number
        self.reads.hold_operand(number)
        return self.operand(f"number{index}", None)._value

    def surviving_proxy(self) -> Proxy | None:
        """Once the function has returned, only what it has stored somewhere is still alive."""
        self._captured.clear()
        return next((proxy for alive in self._proxies if (proxy := alive()) is not None), None)

    # Operations

    def enter(self, operation: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        """Calls an operation on proxies from the traced function, which has and gets stand-ins."""
        if ACTIVE.get() is not self:
            raise InvalidArgument("a traced value is used outside its trace")
        with self.suspended():
            keywords = {keyword: self.inward(arg) for keyword, arg in kwargs.items()}
            return self._outward(operation(*map(self.inward, args), **keywords))

    def inline(self, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inside another traced function, a Function is simply part of it."""

        def given(value: Any) -> Any:
            is_unseen = is_array(value) and not self.sees_uses_of(value)
            return self.enter(lambda proxy: proxy, value) if is_unseen else value

        return self.follower.call(
            body, tuple(map(given, args)), {key: given(arg) for key, arg in kwargs.items()}
        )

    def inward(self, value: Any) -> Any:
        if self.is_stand_in(value):
            return self.proxy_of(value)
        if isinstance(value, list | tuple) and not isinstance(value, Proxy):
            return (list if isinstance(value, list) else tuple)(map(self.inward, value))
        return self.capture(value) if is_array(value) else value

    def _outward(self, value: Any) -> Any:
        if isinstance(value, Proxy):
            return self.stand_in_of(value)
        if isinstance(value, list | tuple) and any(isinstance(item, Proxy) for item in value):
            return type(value)([self._outward(item) for item in value])
        return value

    def operate(self, name: str, *operands: object) -> Any:
        """Applies one of Python's operators."""
        return self.apply(name, *operands)

    def apply(self, name: str, /, *args: object, **kwargs: object) -> Any:
        """Builds an operation of the language, by PyTorch's rules."""
        if not _native.is_known(name):
            raise Unsupported(f"{name} is not part of the language")
        if name in _TAKE_CONSTANTS:
            self.need_constants((*args, *kwargs.values()))
        terms = [self.term(name, arg) for arg in args]
        keywords = {keyword: self.term(name, arg) for keyword, arg in kwargs.items()}
        outcome = _native.apply(name, terms, keywords)
        operands = [leaf for leaf in leaves_of((*args, *kwargs.values())) if isinstance(leaf, Proxy)]
        source = args[0]._view if name in _SURE_VIEWS and args and isinstance(args[0], Proxy) else None

        def result(value: Value, piece: int | None = None) -> Proxy:
            proxy = self.result(name, value, operands)
            if source is not None and proxy._value is value and proxy._memory is operands[0]._memory:
                proxy._view = view_after(source, name, terms[1:], keywords, piece)
            return proxy

        return (
            tuple(map(result, outcome, itertools.count())) if isinstance(outcome, tuple) else result(outcome)
        )

    def einsum(self, equation: str, operands: list[Any]) -> Any:
        """In eager code, an einsum that sums nothing of its only operand gives a view."""
        result = self.apply("einsum", equation, *operands)
        labels, arrow, kept = equation.partition("->")
        if len(operands) == 1 and (not arrow or set(filter(str.isalpha, labels)) <= set(kept)):
            result._become_alias_of(operands[0])
        return result

    def take_effect(self, name: str, value: Value, operands: list[Proxy]) -> Proxy:
        """For a result of the text form, which may be an update."""
        if (parts := _native.parts_of_update(value)) is None:
            return self.result(name, value, operands)
        position, contents = parts
        updated = next(operand for operand in operands if operand._value is self.memories[position].original)
        return updated._overwrite("update", self.result(name, contents, operands))

    def result(self, name: str, value: Value, operands: list[Proxy]) -> Proxy:
        proxy = self.proxy(value)
        proxy._scalars = frozenset().union(*(operand._scalars for operand in operands))
        if name in VIEWS and operands:
            proxy._become_alias_of(operands[0])
        return proxy

    def term(self, name: str, value: Any) -> object:
        """An operand of `name`, as the extension module takes it."""
        if isinstance(value, Proxy):
            return value._value
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, list | tuple):
            return [self.term(name, item) for item in value]
        if is_dtype(value):
            return _native.DType(name_of_dtype(value))
        if KINDS[type(value)] is float:
            return self._number(name, float(value))
        if hasattr(value, "__index__"):
            return operator.index(value)
        raise InvalidArgument(f"{name} cannot take {value!r}, a {type(value).__name__}")

    def cast(self, x: object, dtype: object) -> Any:
        return self.apply("cast", x, self.library.dtype(name_of_dtype(dtype)))

    # Questions that a stand-in would answer wrongly

    def pass_as_they_are(self, positions: Iterable[int]) -> None:
        """Starts the trace again, with no stand-ins for these arguments. With none, it does nothing."""
        if positions and ACTIVE.get() is self:
            self.wanted_as_they_are.update(positions)
            raise Restart

    def need_constants(self, operands: Iterable[object]) -> None:
        """Starts again if any is a run-time scalar, with the floats that it follows from as constants."""
        scalars = [x._scalars for x in operands if isinstance(x, Proxy) and x._value.is_weak]
        self.pass_as_they_are(frozenset().union(*scalars))

    def _ask_the_argument(self, stand_in: Any, question: str) -> None:
        position, kind = self._arguments.get(id(stand_in), (None, object))
        if position is not None and self.can_capture_argument(kind):
            self.pass_as_they_are([position])
        if self.proxy_of(stand_in).ndim == 0:
            self.pass_as_they_are(self.proxy_of(stand_in)._scalars)
        raise Unsupported(
            f"{question} cannot be traced for a {kind.__name__ if position is not None else 'value'}"
        )

    def check_type_test(self, stand_in: Any, classes: list[Any] | None = None) -> None:
        if _native.quantized_result(self.proxy_of(stand_in)._value, self.gpu):
            raise Unsupported("the class of what quantize gives cannot be tested inside a traced function")
        kind = self._arguments.get(id(stand_in), (None, stand_in.__class__))[1]
        if classes is None and type(stand_in) is not kind:
            self._ask_the_argument(stand_in, "type(), unlike isinstance(),")
        for tested in classes or ():
            if not self.goes_by_class(tested) or isinstance(stand_in, tested) != issubclass(kind, tested):
                self._ask_the_argument(stand_in, f"isinstance() with {tested.__name__}")

    def goes_by_class(self, tested: type) -> bool:
        """Whether being an instance of it depends on nothing but the class."""
        is_usual = type(tested).__instancecheck__ in (type.__instancecheck__, ABCMeta.__instancecheck__)
        return is_usual or tested.__module__.startswith("jax")

    def attribute_of(self, stand_in: Any, name: str) -> Any:
        kind, proxy = self._arguments.get(id(stand_in), (None, object))[1], self.proxy_of(stand_in)
        is_known = hasattr(stand_in.__class__, name) and name != "__dict__"
        is_hidden = is_known and name.startswith("_") and not hasattr(type(stand_in), name)
        if proxy._held.is_weak or is_hidden or (kind.__dictoffset__ and not is_known):
            self._ask_the_argument(stand_in, f"the attribute {name}")
        return getattr(proxy, name) if name in ("shape", "ndim", "dtype") else UNKNOWN

    def check_identity_test(self, a: object, b: object) -> None:
        for one, other in () if a is b else ((a, b), (b, a)):
            if id(one) in self.copied_containers and (other is UNKNOWN or type(other) is type(one)):
                raise Unsupported(f"`is` cannot be traced for a {type(one).__name__} among the arguments")
            if self.is_stand_in(one) and self._may_be(one, other):
                self._ask_the_argument(one, "`is` or id()")

    def _may_be(self, stand_in: Any, other: object) -> bool:
        """Whether the plain function could have one object for the two."""
        proxy = self.proxy_of(stand_in)
        if proxy._value.is_weak:
            return other is UNKNOWN or isinstance(other, bool | float)
        if self.is_stand_in(other) and self.proxy_of(other)._memory is proxy._memory:
            return True
        is_outside = other is UNKNOWN or id(other) in self._arguments
        return id(stand_in) in self._arguments and (
            is_outside or (is_array(other) and not self.is_stand_in(other))
        )
