"""What `attributes` and `arrays` call of the record, which imports them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol


class Uses(Protocol):
    """A look-up that runs code which is not followed uses values, and a use leads to further look-ups."""

    classes: dict[type, None]

    def use(self, value: Any, directly: bool = True) -> None: ...
    def use_all(self, values: Iterable[object]) -> None: ...
    def refuse(self, error: BaseException) -> None: ...
