"""The reader's end of the memory that a probe writes to, and the two ways to come by it."""

import mmap
import os
import socket
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path

from llmtop.engine.common.errors import InputError
from llmtop.engine.probe.decoding import GAP_RECORD

# These four repeat `c/records.h`.
MAGIC = 0x34706F746D6C6C  # "llmtop4"
HEAD_BYTES = 4096
CAPACITY = 16 << 20
SPARE_BYTES = 1 << 20  # With less room than this, the probe starts no new record.
# A service may still hold a probe of an earlier layout, which only lacks some records.
READABLE_MAGICS = (MAGIC, MAGIC - (1 << 48), MAGIC - (2 << 48))

FILE_NAME = "/memfd:llmtop-probe"
SOCKET_VARIABLE = "LLMTOP_PROBE_SOCKET"
STEPPING_LEASE_NS = 2_000_000_000
PID = struct.Struct("=i")

# Places of the 64-bit words of `struct ring_head`.
MAGIC_WORD, WRITTEN, DROPPED_PASSES, READ, EPOCH, STEP_EVERY, STEP_UNTIL, TEXT_UNTIL, STAMP_EVERY = range(9)


class Ring:
    """One process's ring. It may have several readers, such as a monitor and `attach`.

    Each keeps its own place, and the foremost makes room for the probe. So one that stands still holds up no other.
    """

    def __init__(self, pid: int, path: Path) -> None:
        """Open the ring by a link in /proc."""
        self.pid = pid
        with path.open("r+b", buffering=0) as file:
            has_our_size = os.fstat(file.fileno()).st_size == HEAD_BYTES + CAPACITY
            if not has_our_size or int.from_bytes(file.read(8), sys.byteorder) not in READABLE_MAGICS:
                raise InputError(f"The probe in process {pid} is another llmtop's. Restart it with this one's.")
            self.memory = mmap.mmap(file.fileno(), 0)
        self.words = memoryview(self.memory)[:HEAD_BYTES].cast("Q")
        self.place = 0  # the bytes since the start that this reader has had
        self.dropped_before = 0
        self.is_stepping = False

    @property
    def has_news(self) -> bool:
        return bool(self.words[WRITTEN] != self.place)

    def make_room(self, written: int) -> None:
        self.place = written
        if not written < self.words[READ] <= self.words[WRITTEN]:  # Another reader may be further.
            self.words[READ] = written

    def skip_the_past(self) -> None:
        """Let go of all that was written so far."""
        self.make_room(self.words[WRITTEN])
        self.dropped_before = self.words[DROPPED_PASSES]
        self.ask_for_descriptions()

    def ask_for_descriptions(self) -> None:
        """Have the probe describe each graph and context again, when it next uses it."""
        self.words[EPOCH] += 1

    def step_every(self, passes: int) -> None:
        """Have one pass in so many stepped through on devices, or none if it is 0.

        This holds for two seconds unless it is said again, so a reader that dies leaves no stepping behind.
        """
        if passes or self.is_stepping:  # Another reader may have asked for it.
            self.words[STEP_UNTIL] = time.monotonic_ns() + STEPPING_LEASE_NS
            self.words[STEP_EVERY] = passes
        self.is_stepping = passes > 0

    def stamp_every(self, passes: int) -> None:
        """Have a Vulkan device time the kernels of one short pass in so many."""
        self.words[STAMP_EVERY] = passes

    def ask_for_text(self) -> None:
        """Have the prompts' text written to the ring. This too holds for two seconds."""
        self.words[TEXT_UNTIL] = time.monotonic_ns() + STEPPING_LEASE_NS

    def take(self) -> bytes:
        """Give the records that were written since the last call, and make room for new ones."""
        start = self.place
        written = self.words[WRITTEN]
        size = written - start
        # The records may wrap around the ring's end, and then go on at its start.
        offset = start % CAPACITY
        before_the_end = min(size, CAPACITY - offset)
        data = self.memory[HEAD_BYTES + offset : HEAD_BYTES + offset + before_the_end]
        data += self.memory[HEAD_BYTES : HEAD_BYTES + size - before_the_end]
        # Behind another reader, records last until the probe comes round again. No record takes half of the ring.
        was_kept = self.words[READ] <= start or self.words[WRITTEN] - start <= CAPACITY // 2
        self.make_room(written)
        if not was_kept or not 0 <= size <= CAPACITY:  # Or something has overwritten the head.
            self.dropped_before -= 1  # The passes that were lost cannot be counted, but a gate must learn of them.
            self.ask_for_descriptions()
            return GAP_RECORD
        # The probe marks a gap only before its next record. Until then a request that was cut off would look finished.
        was_full = size > CAPACITY - SPARE_BYTES
        return data + GAP_RECORD if was_full else data

    def take_dropped_passes(self) -> int:
        """Count the passes that found no room since the last call."""
        before = self.dropped_before
        self.dropped_before = self.words[DROPPED_PASSES]
        return self.dropped_before - before

    def close(self) -> None:
        self.step_every(0)
        self.words.release()
        self.memory.close()


def find_ring(pid: int) -> Ring | None:
    """Open the ring of a running process. One has none without the probe, or before its first pass."""
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # The descriptor was closed meanwhile.
                if str(link.readlink()).startswith(FILE_NAME):
                    return Ring(pid, link)
    return None


class Doorbell:
    """A socket to which each probe sends its ring. So no pass is missed, even of a process that ends at once."""

    def __init__(self, path: Path) -> None:
        """The path must lie in a folder that only this user can enter."""
        self.path = path
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(str(path))
        self.socket.setblocking(False)

    def next_ring(self) -> Ring | None:
        """Give a ring that was sent, if there is one."""
        try:
            message, (descriptor,), _, _ = socket.recv_fds(self.socket, PID.size, 1)
        except BlockingIOError:
            return None
        try:
            (pid,) = PID.unpack(message)
            return Ring(pid, Path(f"/proc/self/fd/{descriptor}"))
        finally:
            os.close(descriptor)
