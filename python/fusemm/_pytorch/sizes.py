"""Result shapes for symbolic sizes.

A traced function sees sizes as plain integers. So it is traced at several, and a formula is fitted to each
size of its results. A symbol that the function fixes, or for which no formula fits, is made a constant.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import combinations, combinations_with_replacement
from typing import Any

import torch

from .._program import Program, TensorType
from .operands import hint_of, type_of

# Values for some symbols. The others keep those of the example.
Probe = dict[Any, int]

# Dynamic sizes start at 2. The two ends show a slice that clips.
_SMALLEST, _FAR = 2, 1_000_003


def result_types(program: Program, values: Sequence[Any]) -> list[TensorType]:
    """The results' sizes may be symbolic. This adds the guards under which they hold."""
    return _result_types(_Prober(program, values))


def follow_formulas(program: Program, values: Sequence[Any]) -> bool:
    """Whether `result_types` would leave every size as free as it is. It adds no guard."""
    try:
        _result_types(_Prober(program, values, may_guard=False))
    except _NeedsGuard:
        return False
    return True


class _NeedsGuard(Exception):
    pass


def _result_types(prober: _Prober) -> list[TensorType]:
    example = prober.results({})
    probes = prober.valid_probes()
    shapes = [
        tuple(prober.formula(probes, index, axis) for axis in range(len(kind.shape)))
        for index, kind in enumerate(example)
    ]
    return [TensorType(kind.dtype, shape) for kind, shape in zip(example, shapes, strict=True)]


class _Prober:
    def __init__(self, program: Program, values: Sequence[Any], may_guard: bool = True) -> None:
        self._program, self._values, self._may_guard = program, values, may_guard
        sizes = [size for value in values for size in getattr(value, "shape", (value,))]
        self._sizes = list(
            {size.node.expr: size for size in sizes if isinstance(size, torch.SymInt)}.values()
        )
        self._symbols: dict[Any, Any] = {}  # From each symbol to a SymInt that is only it.
        for size in self._sizes:
            hint_of(size)
            environment = size.node.shape_env
            for symbol in sorted(size.node.expr.free_symbols, key=str):
                hint = int(environment.backed_var_to_val[symbol])
                self._symbols[symbol] = environment.create_symintnode(symbol, hint=hint)
        # Guards replace the symbols in an expression, so these are read before there are any.
        self._expressions = {
            id(size.node): size.node.expr for size in sizes if isinstance(size, torch.SymInt)
        }
        self._example = {symbol: hint_of(size) for symbol, size in self._symbols.items()}

    def _number(self, size: Any, probe: Probe) -> int:
        if not isinstance(size, torch.SymInt):
            return int(size)
        expression = self._expressions.get(id(size.node), size.node.expr)
        return int(expression.xreplace(self._example | probe))

    def results(self, probe: Probe) -> list[TensorType]:
        types = tuple(type_of(value, lambda size: self._number(size, probe)) for value in self._values)
        return self._program.graph(types).result_types

    def _is_valid(self, probe: Probe) -> bool:
        try:
            found = self.results(probe)
        except Exception:  # The function may refuse a size in any way that it likes.
            return False
        kinds = [[(kind.dtype, len(kind.shape)) for kind in types] for types in (found, self.results({}))]
        return kinds[0] == kinds[1]

    def _moving(self, symbols: Sequence[Any]) -> list[Probe]:
        hint = self._example[symbols[0]]
        return [dict.fromkeys(symbols, value) for value in (_SMALLEST, hint + 1, hint + _FAR)]

    def _fix(self, symbols: Any) -> None:
        for symbol in symbols:
            if not self._may_guard:
                raise _NeedsGuard
            int(self._symbols[symbol])

    def valid_probes(self) -> list[Probe]:
        """Symbols that cannot change alone may change together, as the two inner sizes of a product do."""
        probes: list[Probe] = []
        tied = defaultdict(list)
        for symbol, hint in self._example.items():
            if all(map(self._is_valid, alone := self._moving([symbol]))):
                probes += alone
            else:
                tied[hint].append(symbol)
        for symbols in tied.values():
            if (
                self._may_guard
                and len(symbols) > 1
                and all(map(self._is_valid, together := self._moving(symbols)))
            ):
                probes += together
                for other in symbols[1:]:
                    bool(self._symbols[symbols[0]] == self._symbols[other])
            else:
                self._fix(symbols)
        # Only a probe that moves them all tells a sum from a product.
        joint = {s: value + step for step, probe in enumerate(probes[1::3]) for s, value in probe.items()}
        if self._is_valid(joint):
            return [{}, *probes, joint]
        self._fix(joint)
        return [{}]

    def _terms(self, probes: list[Probe]) -> Iterator[tuple[Any, list[int]]]:
        """What a size may be a linear function of, with the values of that."""
        plain = [(size, [self._number(size, probe) for probe in probes]) for size in self._sizes]
        yield from plain
        for (a, of_a), (b, of_b) in combinations_with_replacement(plain, 2):
            yield a * b, [x * y for x, y in zip(of_a, of_b, strict=True)]
        for (a, of_a), (b, of_b) in combinations(plain, 2):
            yield a + b, [x + y for x, y in zip(of_a, of_b, strict=True)]

    def formula(self, probes: list[Probe], result: int, axis: int) -> Any:
        found = [self.results(probe)[result].shape[axis] for probe in probes]
        if len(set(found)) == 1:
            return found[0]
        for term, at in self._terms(probes):
            moved = next((index for index, value in enumerate(at) if value != at[0]), None)
            if moved is None:
                continue
            slope = Fraction(found[moved] - found[0], at[moved] - at[0])
            offset = found[0] - slope * at[0]
            if slope.denominator == 1 and all(
                slope * x + offset == y for x, y in zip(at, found, strict=True)
            ):
                return term * int(slope) + int(offset)
        for probe, size in zip(probes[:-1], found, strict=False):
            self._fix(probe if size != found[0] else ())
        return found[0]
