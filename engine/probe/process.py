"""Gathers the records of one process's probe into batches."""

from collections import deque
from itertools import count

from llmtop.engine.probe import records as probe
from llmtop.engine.probe.batches import Batch, Draw, infer_spans
from llmtop.engine.probe.graphs import KnownGraph
from llmtop.engine.probe.lanes import Lane, Lanes
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.polling import Numbering

NO_ROOM = 1  # the status of a batch that the KV cache cannot take
MOST_GRAPHS = 64
MOST_SAMPLERS = 4096
MOST_READY_SAMPLERS = 512
MOST_TRANSFERS = 100_000  # of one batch


class ProbedProcess:
    """Knows one process's graphs and samplers, and adds each record to the batch that it belongs to."""

    def __init__(self, command: CommandLine, numbering: Numbering) -> None:
        self.lanes = Lanes(command, numbering)
        self.graphs: dict[int, KnownGraph] = {}
        self.latest: Lane | None = None  # that ran the latest pass
        self.samplers: dict[int, int] = {}  # numbers by address
        self.sampler_numbers = count()
        self.ready_samplers: deque[int] = deque(maxlen=MOST_READY_SAMPLERS)  # addresses, from a reset to a sample
        self.has_new_sampler = False  # since the latest batch began
        self.loose_transfers: list[probe.Transfer] = []  # of a pass outside llama_decode, whose record comes after them
        self.needs_descriptions = False

    def take(self, record: probe.ProbeRecord) -> None:
        """Act on one of the probe's records."""
        match record:
            case probe.Pass():
                self.take_pass(record)
            case probe.BatchBegun(context, start, threads, spans, hashes):
                self.begin(self.lanes.lane(context), Batch(start, spans, threads, is_hooked=True, hashes=hashes))
            case probe.Prompt():
                self.lanes.arrivals.add(record)
            case probe.BatchEnded():
                self.take_batch_end(record)
            case probe.Sample():
                self.take_sample(record)
            case probe.Kernels():
                self.lanes.take_kernels(record)
            case probe.Transfer():
                self.take_transfer(record)
            case probe.SamplerCloned(original, clone):
                self.samplers[clone] = self.number_of(original)
                self.take_readiness(clone)  # It may lie where a freed one did.
            case probe.SamplerRetired(sampler):
                self.samplers.pop(sampler, None)
                self.has_new_sampler = True
                if sampler not in self.ready_samplers:
                    self.ready_samplers.append(sampler)
            case probe.GraphDescribed():
                self.take_graph(record)
            case probe.Context():
                self.lanes.lane(record.context).context = record
            case probe.ContextFreed(context):
                self.lanes.close_lane(context)
            case probe.DeviceDescribed():
                self.lanes.devices[record.name] = record
            case probe.Build():
                self.lanes.build = record
            case probe.Remark(text):
                self.lanes.say_once(text)
            case probe.Gap():
                self.lanes.take_gap()
                self.has_new_sampler = False
                self.ready_samplers.clear()
                self.samplers.clear()  # Any of them may have been reset for another request meanwhile.

    def number_of(self, sampler: int) -> int:
        """Give the number of the sampler at an address. Addresses are used again, and numbers never are."""
        if sampler not in self.samplers:
            if len(self.samplers) >= MOST_SAMPLERS:
                del self.samplers[next(iter(self.samplers))]
            self.samplers[sampler] = next(self.sampler_numbers)
        return self.samplers[sampler]

    def take_readiness(self, sampler: int) -> bool:
        """Tell whether the sampler at an address has been reset and not used since. From now on it counts as used."""
        is_ready = sampler in self.ready_samplers
        if is_ready:
            self.ready_samplers.remove(sampler)
        return is_ready

    def take_graph(self, described: probe.GraphDescribed) -> None:
        """Keep a graph. With too many, the oldest is forgotten. If it is used again, all are described again."""
        self.graphs.pop(described.id, None)
        if len(self.graphs) >= MOST_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        self.graphs[described.id] = KnownGraph(described)

    def begin(self, lane: Lane, batch: Batch) -> None:
        """Finish a lane's batch, and make this one its open batch."""
        self.lanes.finish(lane)
        batch.has_new_sampler = self.has_new_sampler
        self.has_new_sampler = False
        lane.batch = batch
        lane.is_open = True
        self.latest = lane

    def take_pass(self, one: probe.Pass) -> None:
        """Add a pass to its context's open batch. A pass outside llama_decode is a batch of its own."""
        graph = self.graphs.get(one.graph)
        transfers = self.loose_transfers
        self.loose_transfers = []
        if graph is None:
            self.lanes.lost_passes += 1
            self.needs_descriptions = True
        elif not graph.is_forward_pass:
            return
        elif one.context:
            self.add_to_open_batch(one, graph)
        else:
            self.begin_unhooked_batch(one, graph, transfers)

    def add_to_open_batch(self, one: probe.Pass, graph: KnownGraph) -> None:
        """Add a pass to the call of llama_decode that is under way. It is lost if that call's start was dropped."""
        lane = self.lanes.lane(one.context)
        if lane.batch and lane.is_open and lane.batch.end is None:
            lane.batch.passes.append((one, graph))
        else:
            self.lanes.lost_passes += 1

    def begin_unhooked_batch(self, one: probe.Pass, graph: KnownGraph, transfers: list[probe.Transfer]) -> None:
        """Make a batch of one pass. Its context is not known, so its scheduler stands for the lane."""
        # A program's threads for prompts may differ from those for single tokens, which stand for the model.
        threads = one.threads if one.tokens == 1 else 0
        batch = Batch(one.start, infer_spans(one), threads, is_hooked=False, end=one.end, passes=[(one, graph)])
        batch.hashes = one.hashes
        batch.transfers = [transfer for transfer in transfers if transfer.start >= one.start]
        self.begin(self.lanes.lane((one.scheduler, graph.is_language_model)), batch)

    def take_batch_end(self, ended: probe.BatchEnded) -> None:
        lane = self.lanes.by_key.get(ended.context)
        if lane is None or lane.batch is None or not lane.is_open:
            return
        lane.batch.end = ended.end
        if ended.status != 0:  # The program tries again with a smaller batch, or gives up.
            self.lanes.take_failure(lane, is_final=ended.status != NO_ROOM or lane.batch.tokens == 1)

    def take_transfer(self, transfer: probe.Transfer) -> None:
        """Add a transfer to the latest batch. Outside llama_decode it may be the next pass's, so it is kept too."""
        batch = self.latest.batch if self.latest and self.latest.is_open else None
        if batch and len(batch.transfers) < MOST_TRANSFERS:
            batch.transfers.append(transfer)
        if not (batch and batch.is_hooked) and len(self.loose_transfers) < MOST_TRANSFERS:
            self.loose_transfers.append(transfer)

    def take_sample(self, sample: probe.Sample) -> None:
        """Add a sample to the batch whose logits it was drawn from."""
        is_first = self.take_readiness(sample.sampler)
        lane = self.lanes.lane(sample.context)
        if lane.batch is None and self.latest and self.latest.batch and not self.latest.batch.is_hooked:
            self.latest.context = lane.context  # Only now is it known which context those passes belong to.
            lane = self.latest
        place = lane.batch.locate(sample.row) if lane.batch else None
        if lane.batch is None or place is None:
            return
        span, position = place
        draw = Draw(span, position, self.number_of(sample.sampler), sample.start, sample.end, sample.is_last, is_first)
        if lane.is_open:
            lane.batch.draws.append(draw)
        elif lane.requests:
            lane.requests.count_late_draw(draw)
