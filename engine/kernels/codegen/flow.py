"""Loops, branches and variables of a kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llmtop.engine.kernels.codegen.values import Index, Value, emit, index


class Variable:
    """A value that changes inside a loop. It ends up in a register."""

    def __init__(self, initial: Index) -> None:
        initial = index(initial)
        with emit().goto_entry_block():
            self.slot = emit().alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(emit().load(self.slot))

    @value.setter
    def value(self, value: Value) -> None:
        emit().store(value.ir, self.slot)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Emit the body of a `with` block so that it runs only if the condition holds."""
    with emit().if_then(condition.ir):
        yield


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """Emit the body of a `with` block as a while loop. `condition` is called once, to emit the test."""
    builder = emit()
    test, body, after = (builder.append_basic_block(name) for name in ("test", "body", "after"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().ir, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """Emit the body of `for i in loop(...)` once, as a loop that the processor runs."""
    counter = Variable(start)
    with repeat(lambda: counter.value < stop):
        yield counter.value
        counter.value += step


def strides(length: int, lanes: int) -> Iterator[tuple[Value, int]]:
    """Cover `length` elements with (offset, lanes): a loop over whole vectors, then one shorter vector."""
    whole = length - length % lanes
    if whole:
        for offset in loop(0, whole, lanes):
            yield offset, lanes
    if whole < length:
        yield index(whole), length - whole
