"""Says what makes the figures of a load test less than they seem."""

from collections.abc import Iterator, Sequence

from llmtop.engine.bench.load.endpoint import Endpoint
from llmtop.engine.bench.load.jobs import Job
from llmtop.engine.bench.load.streaming import shortened
from llmtop.engine.bench.server_cells import ServerCell, answered


def about_answers(cell: ServerCell, output_tokens: int) -> Iterator[str]:
    """Warn of answers that did not fail, but are not what was asked for."""
    url = cell.endpoint.url
    good = answered(cell.rounds)
    if cell.prompt_tokens and any(
        each.output_tokens is not None and each.output_tokens < output_tokens for each in good
    ):
        yield f"{url} ended some answers before {output_tokens:,} tokens."
    if any(not each.has_usage for each in good):
        yield f"{url} streams no count of tokens. So prompts have none, and answers only if they reached their limit."
    if any(each.output_tokens is None for each in good):
        yield f"Some answers of {url} have no count, so they have no TPOT and their load no tok/s. Try a lower -n."
    if cell.depth and any(each.cached_tokens is not None and each.cached_tokens < cell.depth / 2 for each in good):
        yield f"{url} did not have the shared prefix in its cache for every request."
    if cell.has_cut_prompts:
        which = (
            f"prompts of {cell.depth + cell.prompt_tokens:,} tokens" if cell.prompt_tokens else "some of your prompts"
        )
        yield f"{url} cut {which} short. Give it a larger context."
    if any(each.ttft_ms is None for each in good):
        yield f"Some answers of {url} showed no token, so they have no TTFT and meet no limit. Raise -n."
    if any(each.arrived_at_once for each in good):
        yield (
            f"Some answers of {url} arrived at once, so they have no TPOT and miss any --max-tpot. "
            "If a proxy is in between, turn its buffering off."
        )


def about_fields(endpoint: Endpoint, jobs: Sequence[Job]) -> Iterator[str]:
    """Warn of the fields in the user's own prompts that have no effect on a server."""
    if any(job.fields.get("model", endpoint.model) != endpoint.model for job in jobs):
        yield f"Your prompts name another model than {endpoint.url} was asked for. Choose it with --served-model."
    if endpoint.speaks_ollama and (unknown := {name for job in jobs for name in job.unknown_to_ollama()}):
        names = shortened(", ".join(sorted(unknown)))
        yield f"Ollama's own API ignores these fields of your prompts: {names}. Try {endpoint.url}/v1."


def warnings_about(cells: Sequence[ServerCell], jobs: Sequence[Job], output_tokens: int) -> Iterator[str]:
    """Give every warning, some of them several times. `jobs` are the user's own prompts, if there are any."""
    if any(traffic.client_was_the_limit for cell in cells for traffic in cell.rounds):
        yield "The client was itself a limit: llmtop took some chunks late. Run it on a machine with a free core."
    for cell in cells:
        endpoint = cell.endpoint
        yield from about_answers(cell, output_tokens)
        if endpoint.avoids_v1:
            yield f"{endpoint.url} was asked in Ollama's own API, since /v1 could change the loaded model's context."
        # A server that is given twice gets each prompt twice.
        twins = {
            each.server for each in cells if (each.endpoint.url, each.endpoint.model) == (endpoint.url, endpoint.model)
        }
        sent = sum(len(each.exchanges) for each in cells if each.server == cell.server)
        if jobs and (sent > len(jobs) or len(twins) > 1):
            yield "Your prompts were sent more than once, so they may have come from the server's cache."
    for endpoint in {cell.server: cell.endpoint for cell in cells}.values():
        yield from about_fields(endpoint, jobs)
