"""The two callbacks that llama.cpp is given, in machine code, because each is called for every node of every pass.

The scheduler asks its evaluation callback about each node before it runs any. The answer "no" leaves the graph in one
piece, so that callback can list the nodes of each split just before it runs. The answer "yes" makes the scheduler stop
after the node and wait for it, which is slow but works on every device.

ggml's CPU backend asks its abort callback after each node, on its first thread. That callback reads the clock.
"""

from dataclasses import dataclass
from enum import IntEnum, auto

from llvmlite import ir

from llmtop.engine.inference.backends.llamacpp.nodes import Layout
from llmtop.engine.kernels.codegen.flow import Variable, loop, repeat, when
from llmtop.engine.kernels.codegen.kernel import Specialization, begin_function
from llmtop.engine.kernels.codegen.target import Target
from llmtop.engine.kernels.codegen.values import ADDRESS, I8, I32, I64, VOID, Pointer, Value, call, constant, emit
from llmtop.engine.kernels.pool import read_clock

MAX_NODES = 1 << 17
MAX_OPS = 256
MAX_EXPERTS = 1024
MAX_ROUTED = 4096
IDS_SOURCE = 2  # the place of the experts' ids among the sources of a routed product


class Word(IntEnum):
    """The 64-bit words of the state that the callbacks share with `Tracer`."""

    LISTING = 0  # 1 while a pass is traced
    STAMPING = auto()  # 1 if the abort callback reads the clock, and 0 if the evaluation callback does
    CLOCK = auto()  # the address of the clock's function
    NODES = auto()  # the address of the nodes' addresses, views included
    NODE_COUNT = auto()
    START = auto()  # the clock when the first node was listed
    END = auto()  # the clock when the logits had arrived
    LISTED_AT = auto()  # the address of the clock's reading when each node was listed, or 0 for no such readings
    READINGS = auto()  # the address of the clock's readings
    READING_COUNT = auto()
    STOPS = auto()  # the address of a byte for each operation, which says whether to stop after it; or 0 for no stops
    STOPPED_AT = auto()  # the address of each reading's place in NODES, which only the evaluation callback knows
    HOOK = auto()  # the address of a function that is given each node that was stopped at, or 0
    ERRANDS = auto()  # the address of the next `Errand`
    ROUTED_OP = auto()  # the number of MUL_MAT_ID, or -1 if its ids are on a device
    ROUTED_COUNT = auto()
    USED = auto()  # the address of a byte for each expert of each routed product
    ON_NODE = auto()  # the address of the evaluation callback
    AFTER_NODE = auto()  # the address of the abort callback


class Errand(IntEnum):
    """The words of something that the abort callback must do before one of its readings."""

    READING = 0  # the number of that reading, or -1 at the end of the errands
    NODE = auto()  # the place in NODES of the node that has just run
    DELAY_NS = auto()


def field(tensor: Pointer, offset: int, number: int = 0) -> Value:
    """Read a 64-bit field of a `ggml_tensor`, or element `number` of an array of them."""
    return (tensor + offset).view(I64)[number]


def op_of(node: Pointer) -> Value:
    return (node + Layout.op.offset).view(I32).load().to(I64) & MAX_OPS - 1


def note_experts(state: Pointer, node: Pointer) -> None:
    """If the node is a routed product, mark the experts that it used. Later nodes overwrite the ids."""
    with when(op_of(node).equals(state[Word.ROUTED_OP]) & (state[Word.ROUTED_COUNT] < MAX_ROUTED)):
        ids = Pointer.at(field(node, Layout.src.offset, IDS_SOURCE), I8)  # [experts of a token, tokens]
        used = Pointer.at(state[Word.USED], I8) + state[Word.ROUTED_COUNT] * MAX_EXPERTS
        for token in loop(0, field(ids, Layout.ne.offset, 1)):
            row = Pointer.at(field(ids, Layout.data.offset) + token * field(ids, Layout.nb.offset, 1), I32)
            for slot in loop(0, field(ids, Layout.ne.offset)):
                used[row[slot].to(I64) & MAX_EXPERTS - 1] = 1
        state[Word.ROUTED_COUNT] += 1


def add_reading(state: Pointer) -> None:
    Pointer.at(state[Word.READINGS], I64)[state[Word.READING_COUNT]] = read_clock(state[Word.CLOCK])
    state[Word.READING_COUNT] += 1


def on_node(node: Pointer, asks: Value, state: Pointer) -> Value:
    """Asked, list the node and say whether to stop after it. Called again after such a stop, say "go on"."""
    answer = Variable(constant(0, I8))
    count = state[Word.NODE_COUNT]
    with when(asks & (state[Word.LISTING] > 0) & (count < MAX_NODES)):
        with when(count.equals(0)):
            state[Word.START] = read_clock(state[Word.CLOCK])
        Pointer.at(state[Word.NODES], I64)[count] = node.address
        with when(state[Word.LISTED_AT] > 0):
            Pointer.at(state[Word.LISTED_AT], I64)[count] = read_clock(state[Word.CLOCK])
        state[Word.NODE_COUNT] = count + 1
        with when(state[Word.STOPS] > 0):
            answer.value = Pointer.at(state[Word.STOPS], I8)[op_of(node)]
    with when(asks.equals(0)):
        with when(state[Word.HOOK] > 0):
            call(state[Word.HOOK], VOID, node.address)
        with when(state[Word.STAMPING].equals(0)):
            Pointer.at(state[Word.STOPPED_AT], I64)[state[Word.READING_COUNT]] = count - 1
            add_reading(state)
        note_experts(state, node)
        answer.value = constant(1, I8)
    return answer.value


def after_node(state: Pointer) -> None:
    """Run the errand that is due, if one is, and read the clock."""
    with when((state[Word.STAMPING] > 0) & (state[Word.READING_COUNT] < MAX_NODES)):
        errand = Pointer.at(state[Word.ERRANDS], I64)
        with when(errand[Errand.READING].equals(state[Word.READING_COUNT])):
            state[Word.ERRANDS] = (errand + len(Errand)).address
            with when(errand[Errand.NODE] < state[Word.NODE_COUNT]):
                address = Pointer.at(state[Word.NODES], I64)[errand[Errand.NODE]]
                note_experts(state, Pointer.at(address, I8))
            with when(errand[Errand.DELAY_NS] > 0):
                end = read_clock(state[Word.CLOCK]) + errand[Errand.DELAY_NS]
                with repeat(lambda: read_clock(state[Word.CLOCK]) < end):
                    pass
        add_reading(state)


def mark_end(state: Pointer) -> None:
    """Note the end of a pass on the clock that the callbacks read."""
    state[Word.END] = read_clock(state[Word.CLOCK])


def repeat_calls(state: Pointer) -> None:
    """Call both callbacks as the last pass did, with no work between the calls, so that their cost can be timed."""
    nodes = state[Word.NODE_COUNT]
    readings = state[Word.READING_COUNT]
    state[Word.NODE_COUNT] = 0
    state[Word.READING_COUNT] = 0
    for place in loop(0, nodes):
        call(state[Word.ON_NODE], I32, Pointer.at(state[Word.NODES], I64)[place], constant(1, I8), state.address)
    for _ in loop(0, readings):
        call(state[Word.AFTER_NODE], I32, state.address)


@dataclass(frozen=True)
class EvaluationCallback(Specialization):
    """A function with the signature of `ggml_backend_sched_eval_callback`."""

    def build(self, symbol: str, target: Target) -> str:
        """Give LLVM's text for `bool symbol(node, bool ask, state)`."""
        function = begin_function(symbol, target, ir.FunctionType(I32, [ADDRESS, I8, ADDRESS]))
        node, ask, state = function.args
        emit().ret(self.body(Pointer(node, I8), (Value(ask) & 1) > 0, Pointer(state, I64)).unsigned(I32).ir)
        return str(function.module)


@dataclass(frozen=True)
class AbortCallback(Specialization):
    """A function with the signature of `ggml_abort_callback`, which never aborts."""

    def build(self, symbol: str, target: Target) -> str:
        """Give LLVM's text for `bool symbol(state)`."""
        function = begin_function(symbol, target, ir.FunctionType(I32, [ADDRESS]))
        self.body(Pointer(function.args[0], I64))
        emit().ret(constant(0, I32).ir)
        return str(function.module)
