"""The decode loop: loads a model, and turns a load into steps."""

from collections.abc import Iterator
from datetime import datetime
from itertools import count, islice
from pathlib import Path
from time import perf_counter_ns

from msgspec.structs import replace

from llmtop.engine import __version__
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import Progress
from llmtop.engine.common.settings import Load, Settings
from llmtop.engine.inference.backends import open_backend, open_tokenizer
from llmtop.engine.inference.profiling.prompts import check_audio, describe_prompt, filler, prompt_ids
from llmtop.engine.inference.profiling.sampling import Sampler, suppressed_tokens
from llmtop.engine.inference.profiling.stepper import Stepper
from llmtop.engine.machine.facts import this_machine
from llmtop.engine.meters.devices import DeviceMeter
from llmtop.engine.meters.process import ProcessMeter
from llmtop.engine.meters.system import SystemMeter
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.summary import describe_model
from llmtop.engine.records.descriptions import Peaks
from llmtop.engine.records.header import OWN_FEATURES, Header
from llmtop.engine.records.steps import Step

WARMUP_TOKENS = 3
BRIEF_WARMUP_PROMPT = 4  # tokens, which read every weight of a dense model
ROOM_FOR_AN_ANSWER = 256  # in a default context, when no number of tokens is asked for


def ollama_note(engine: str) -> str:
    """Keep a reader from taking the speed of `ollama:NAME` for Ollama's."""
    return f"This is llmtop's {engine} engine on Ollama's file. For Ollama's own speed, use llmtop attach."


def setup_step(phase: str, *, start_ns: int, wall_ns: int) -> Step:
    """Describe work that comes before any token."""
    return Step(run=0, phase=phase, start_ns=start_ns, wall_ns=wall_ns, position=0, tokens=0, stage_ns=None)


class Loop:
    """A loaded model with its prompt. Go through `prepare` once, and then through `run` for each answer."""

    def __init__(self, path: Path, settings: Settings, load: Load, progress: Progress) -> None:
        origin_ns = perf_counter_ns()
        self.given_name = ""  # what the user calls the model
        self.asked_settings = settings  # `backend.settings` has those that took effect
        self.load = load
        self.progress = progress

        progress("Loading the model", 0, 0)
        self.file = ModelFile(path)
        check_audio(self.file, load)
        self.tokenizer = open_tokenizer(self.file, settings)
        self.ids = self.read_prompt()
        self.backend = open_backend(self.file, settings, self.positions_needed(), progress)
        load_ns = perf_counter_ns() - origin_ns

        self.backend.compile(batches=len(self.ids) > 1 or load.depth > 1)
        self.stepper = Stepper(self.backend, self.tokenizer, load.top, origin_ns)
        compile_ns = perf_counter_ns() - origin_ns - load_ns
        self.setup = [
            setup_step("load", start_ns=0, wall_ns=load_ns),
            setup_step("compile", start_ns=load_ns, wall_ns=compile_ns),
        ]

        self.process_meter = ProcessMeter(weight_files=self.file.paths)
        self.system_meter = SystemMeter()
        self.device_meter = DeviceMeter()
        self.start = self.backend.snapshot()  # the context that each run begins with
        self.runs = count()

    def read_prompt(self) -> list[int]:
        """Give the ids that each run begins with."""
        return prompt_ids(self.tokenizer, self.load)

    def positions_needed(self) -> int:
        """Count the tokens that the context must hold for one run."""
        answer = self.load.tokens
        if answer is None:
            answer = 1 if self.asked_settings.context else ROOM_FOR_AN_ANSWER
        return self.load.depth + len(self.ids) + answer

    def sampler(self) -> Sampler:
        """Make the sampler of the present run. Each run draws from the next seed."""
        sampling = replace(self.load.sampling, seed=self.load.sampling.seed + self.stepper.run)
        return Sampler(sampling, suppressed_tokens(self.file))

    def header(self, peaks: Peaks | None) -> Header:
        """Describe the model, the engine and the machine, for the start of a recording."""
        engine = self.backend.info
        if self.given_name.startswith("ollama:"):
            engine = replace(engine, notes=(ollama_note(engine.name), *engine.notes))
        return Header(
            model=replace(describe_model(self.file), given_name=self.given_name),
            engine=engine,
            settings=self.backend.settings,
            machine=this_machine(),
            peaks=peaks,
            stages=self.stepper.stages,
            placements=self.backend.placements,
            provides=(*OWN_FEATURES, "devices") if self.backend.info.device else OWN_FEATURES,
            llmtop=__version__,
            created=datetime.now().astimezone().isoformat(timespec="seconds"),
        )

    def set_prompt(self, prompt: str) -> None:
        """Use another prompt from the next run on. One that does not fit is refused, and changes nothing."""
        load = replace(self.load, prompt=prompt, ids=None, prompt_tokens=None)
        ids = prompt_ids(self.tokenizer, load)
        context = self.backend.settings.context
        if load.depth + len(ids) + (load.tokens or 1) > context:
            raise InputError(f"This prompt of {len(ids):,} tokens does not fit the context of {context:,}. Shorten it.")
        self.backend.compile(batches=True)
        self.load = load
        self.ids = ids

    def metered(self, step: Step, *, closely: bool = False) -> Step:
        """Add the counters to a step. `closely` also takes the expensive readings, whether or not they are due."""
        if closely:
            self.process_meter.read_page_tables()
        memory = self.backend.memory()
        step.counters = self.process_meter.sample()
        step.counters.state_bytes = memory.state
        step.counters.scratch_bytes = memory.scratch
        if closely or self.system_meter.is_due:
            step.surroundings = self.system_meter.sample(self.process_meter.weights_resident)
            step.surroundings.devices = self.device_meter.sample()
        return step

    def prepare(self, *, briefly: bool = False) -> Iterator[Step]:
        """Fill the context to its depth, then warm up. A brief warm-up takes only the start of the prompt."""
        yield from map(self.metered, self.setup)
        for step in self.stepper.prefill(filler(self.load.depth, self.file.vocabulary_size), "depth"):
            self.progress("Filling the context", self.backend.position, self.load.depth)
            yield self.metered(step)
        self.start = self.backend.snapshot()
        for done in range(self.load.warmup):
            self.progress("Warming up", done, self.load.warmup)
            yield from map(self.metered, self.warm_up(self.ids[:BRIEF_WARMUP_PROMPT] if briefly else self.ids))

    def warm_up(self, ids: list[int]) -> Iterator[Step]:
        """Run the first batch of a prompt, and a few tokens."""
        self.backend.restore(self.start)
        yield from islice(self.stepper.prefill(ids, "warmup"), 1)
        for _ in range(min(WARMUP_TOKENS, self.backend.settings.context - self.backend.position)):
            yield self.stepper.decode(self.sampler(), "warmup")

    def run(self) -> Iterator[Step]:
        """Yield the steps of one prompt and its answer."""
        self.stepper.run = next(self.runs)
        self.backend.restore(self.start)
        for number, step in enumerate(self.stepper.prefill(self.ids, "prefill")):
            is_first = number == 0
            if is_first:
                step.prompt = describe_prompt(self.load)
            yield self.metered(step, closely=is_first)

        sampler = self.sampler()
        # A number of tokens that was asked for is decoded exactly, even past an end token.
        stops_at_end_token = self.load.tokens is None
        room = self.backend.settings.context - self.backend.position
        max_tokens = room if self.load.tokens is None else self.load.tokens
        for decoded in range(1, max_tokens + 1):
            step = self.stepper.decode(sampler)
            has_ended = stops_at_end_token and step.token in self.tokenizer.end_tokens
            yield self.metered(step, closely=has_ended or decoded == max_tokens)
            if has_ended:
                return
