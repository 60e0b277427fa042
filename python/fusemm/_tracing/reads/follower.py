"""Runs a function under Python's trace hook, and shows the record each instruction of each frame."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any

from ..._native import Error
from .code import Treatment, treatment_of
from .record import Reads
from .shadow import Shadow


class Follower:
    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._shadows: dict[FrameType, Shadow] = {}
        self._nested_code: set[CodeType] = set()  # That of the functions that followed code may have made.
        self._ignored: FrameType | None = None  # Nothing is followed until this frame returns.

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A collection would run finalizers in the midst of the function, as if it had called them.
        collects, other_hook = gc.isenabled(), sys.gettrace()
        gc.disable()
        try:
            # A debugger's prompt is itself inside a hook, where no other is called unless one asks.
            return sys.call_tracing(self._hooked, (function, args, kwargs))
        finally:
            sys.settrace(other_hook)
            self._shadows.clear()
            if collects:
                gc.enable()
            self._reads.raise_refusal()

    def _hooked(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports none unless some frame has asked before.
        hook = self._on_call
        sys.settrace(hook)
        result = self.call(function, args, kwargs)
        is_replaced = sys.gettrace() is not hook
        sys.settrace(None)
        if is_replaced:
            self._reads.serves_once("a debugger has interrupted it")
        return result

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """How fusemm's own code, which is not followed, calls the user's."""
        ignored, self._ignored = self._ignored, sys._getframe()
        try:
            self._reads.use(function)
            self._ignored = None
            return function(*args, **kwargs)
        finally:
            self._ignored = ignored

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if self._ignored is not None or code is _CALL:
            return None
        treatment = self._guarded(self._enter, frame)
        if treatment is Treatment.TRUSTED:
            return None
        frame.f_trace_lines = False
        if treatment is Treatment.IGNORED:
            self._ignored = frame
            return self._on_ignored_event
        self._nested_code.update(constant for constant in code.co_consts if type(constant) is CodeType)
        self._shadows[frame] = Shadow(self._reads, frame)
        frame.f_trace = self._on_event  # Python 3.13 reports opcodes only if this comes first.
        frame.f_trace_opcodes = True
        return self._on_event

    def _enter(self, frame: FrameType) -> Treatment:
        code, module, parent = frame.f_code, frame.f_globals.get("__name__"), frame.f_back
        assert parent is not None
        caller = self._shadows.get(parent)
        treatment = Treatment.IGNORED if caller is not None and caller.is_silent else treatment_of(module)
        if treatment is Treatment.IGNORED:
            return treatment
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        # Trusted code has helpers of its own, but may also call what the user gave it.
        is_helper = caller is None and parent.f_code is not _CALL and module is not None
        package = module.partition(".")[0] if is_helper and module else None
        if treatment is Treatment.FOLLOWED and package not in sys.stdlib_module_names:
            if self._reads.enter(code, first, is_nested=code in self._nested_code):
                return Treatment.FOLLOWED
            if package != "torch":
                self._reads.serves_once(f"it comes to run {code.co_name} in a way that cannot be followed")
                return Treatment.IGNORED
        self._reads.enter_unfollowed(code, first)
        self._reads.stand_ins.entering_library(f"{module}.{code.co_name}", first)
        return Treatment.TRUSTED

    def _on_ignored_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "return":
            self._ignored = None
            self._reads.use(arg if type(arg) is ModuleType else None)  # As from import_module.
        return self._on_ignored_event

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        if frame in self._shadows:  # A generator may go on after the trace.
            self._guarded(self._apply, frame, event, arg)
        return self._on_event

    def _apply(self, frame: FrameType, event: str, arg: Any) -> None:
        self._reads.arrays.end_instruction()
        shadow = self._shadows[frame]
        if event == "opcode":
            shadow.advance()
        elif event == "exception":
            # If the function catches ours, it takes a branch that the plain one would not take.
            if isinstance(arg[1], Error):
                self._reads.refuse(arg[1])
            shadow.forget()
            if isinstance(arg[1], AttributeError) and arg[1].name is not None:
                self._reads.attributes.read_of_any(arg[1].name, may_be_missing=True)
        elif event == "return":
            self._shadows.pop(frame).forget()
            caller = self._shadows.get(frame.f_back) if frame.f_back else None
            if caller is None or not caller.receive(frame.f_code, arg):
                self._reads.use(arg, directly=False)

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        """An error in a hook goes to the function, which might catch it, and ends the hook."""
        try:
            return work(*args)
        except BaseException as error:
            self._reads.refuse(error)
            raise


_CALL = Follower.call.__code__
