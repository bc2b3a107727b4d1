"""The scheduler's evaluation callback, in machine code: it is asked about every node, also on untraced tokens."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from engine.backends.llamacpp.library import Library
from engine.backends.llamacpp.nodes import Layout, check_layout
from engine.kernels.codegen.compiler import compiler_for
from engine.kernels.codegen.flow import Variable, loop, when
from engine.kernels.codegen.kernel import Specialization, begin_function
from engine.kernels.codegen.target import Target, host_target
from engine.kernels.codegen.values import ADDRESS, I8, I32, I64, VOID, Pointer, Value, call, constant, emit, index
from engine.kernels.pool import address_of, clock_address, read_clock

MAX_NODES = 1 << 17
MAX_OPS = 256
MAX_EXPERTS = 1024
MAX_ROUTED = 4096
# Words of the state. RECORDS has a node's address and nanoseconds; USED has a byte for each expert of a routed product.
TRACING, CLOCK, LAST, COUNT, RECORDS, WATCHED, HOOK, ROUTED_OP, ROUTED_COUNT, USED = range(10)
VIEWS = (b"NONE", b"VIEW", b"RESHAPE", b"PERMUTE", b"TRANSPOSE")  # compute nothing
HOOK_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def field(tensor: Pointer, offset: int, number: int = 0) -> Value:
    return (tensor + offset).view(I64)[number]


def note_experts(state: Pointer, node: Pointer) -> None:
    """The ids are overwritten by later nodes, so they are read now."""
    ids = Pointer.at(field(node, Layout.src.offset, 2), I8)
    used = Pointer.at(state[USED], I8) + state[ROUTED_COUNT] * MAX_EXPERTS
    for token in loop(0, field(ids, Layout.ne.offset, 1)):
        row = Pointer.at(field(ids, Layout.data.offset) + token * field(ids, Layout.nb.offset, 1), I32)
        for slot in loop(0, field(ids, Layout.ne.offset)):
            used[row[slot].to(I64) & MAX_EXPERTS - 1] = 1
    state[ROUTED_COUNT] += 1


def watch_node(node: Pointer, asks: Value, state: Pointer) -> Value:
    """Asked, it says whether to stop after this node. Called again once the node is done, it must say "go on"."""
    answer = Variable(constant(0, I8))
    op = (node + Layout.op.offset).view(I32).load().to(I64) & MAX_OPS - 1
    with when(asks & (state[TRACING] > 0)):
        with when(state[LAST].equals(0)):
            state[LAST] = read_clock(state[CLOCK])
        with when(state[COUNT] < MAX_NODES):
            answer.value = Pointer.at(state[WATCHED], I8)[op]
    with when(asks.equals(0)):
        now = read_clock(state[CLOCK])
        record = Pointer.at(state[RECORDS], I64) + state[COUNT] * 2
        record[0] = node.address
        record[1] = now - state[LAST]
        state[LAST] = now
        state[COUNT] += 1
        with when(op.equals(state[ROUTED_OP]) & (state[ROUTED_COUNT] < index(MAX_ROUTED))):
            note_experts(state, node)
        with when(state[HOOK] > 0):
            call(state[HOOK], VOID, node.address)
        answer.value = constant(1, I8)
    return answer.value


@dataclass(frozen=True)
class Callback(Specialization):
    def build(self, symbol: str, target: Target) -> str:
        """LLVM's text for `bool symbol(node, bool ask, state)`."""
        function = begin_function(symbol, target, ir.FunctionType(I32, [ADDRESS, I8, ADDRESS]))
        node, ask, state = function.args
        emit().ret(self.body(Pointer(node, I8), (Value(ask) & 1) > 0, Pointer(state, I64)).unsigned(I32).ir)
        return str(function.module)


class Tracer:
    def __init__(self, library: Library, *, on_host: bool) -> None:
        check_layout(library)
        self.address = compiler_for(host_target()).address(Callback(watch_node, (), ()))
        self.records = np.zeros((MAX_NODES, 2), np.int64)
        self.watched = np.ones(MAX_OPS, np.uint8)
        self.used = np.zeros((MAX_ROUTED, MAX_EXPERTS), np.uint8)
        self.state = np.zeros(10, np.int64)
        self.state[[CLOCK, RECORDS, WATCHED]] = clock_address(), self.records.ctypes.data, self.watched.ctypes.data
        self.state[[USED, ROUTED_OP]] = self.used.ctypes.data, -1
        missing = {*VIEWS, b"MUL_MAT_ID"}
        for op in range(MAX_OPS):  # ggml does not tell how many operations there are, so stop at the last one needed
            name = library.ggml["ggml_op_name"](op)
            self.watched[op] = name not in VIEWS
            self.state[ROUTED_OP] = op if name == b"MUL_MAT_ID" and on_host else self.state[ROUTED_OP]
            if not (missing := missing - {name}):
                break

    def start(self, hook: Callable[[int], None] | None = None) -> None:
        self.hook = HOOK_TYPE(hook) if hook else None
        self.used[: self.state[ROUTED_COUNT]] = 0
        self.state[[TRACING, LAST, COUNT, ROUTED_COUNT, HOOK]] = 1, 0, 0, 0, address_of(self.hook) if hook else 0

    def stop(self) -> None:
        self.state[TRACING] = 0

    def nodes(self) -> np.ndarray:
        """[node][address, nanoseconds]"""
        return self.records[: self.state[COUNT]]

    def experts(self) -> list[list[int]]:
        """Those that each routed product used."""
        return [np.flatnonzero(row).tolist() for row in self.used[: self.state[ROUTED_COUNT]]]
