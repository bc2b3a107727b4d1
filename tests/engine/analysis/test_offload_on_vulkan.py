"""The findings about offloading, on a real llama-server with a Vulkan device in software."""

import pytest

from tests.probing import probed_llama_server
from tests.programs import vulkan_environment

OFFLOAD_FINDINGS = ("partial_offload", "cpu_fallback", "slow_copies")


@pytest.mark.parametrize(
    ("name", "flags", "beginning"),
    [
        ("llama", ("-ngl", 0), None),
        ("llama", ("-ngl", 2), "1 of 2 layers is on the processor."),
        ("llama", ("-ngl", 99), None),
        ("mixtral", ("-ngl", 99, "--n-cpu-moe", 1), "The experts of 1 of 2 layers are on the processor, as"),
    ],
    ids=["none", "some", "all", "experts"],
)
def test_only_partial_offload_fires_and_only_where_it_should(tmp_path, family, name, flags, beginning):
    with probed_llama_server(tmp_path, family(name), "-c", 256, *flags, env=vulkan_environment()) as probed:
        probed.complete("The sea", 24, ignore_eos=True)
    found = [finding for finding in probed.report["findings"] if finding["name"] in OFFLOAD_FINDINGS]
    assert [finding["name"] for finding in found] == (["partial_offload"] if beginning else [])
    assert all(finding["summary"].startswith(beginning) for finding in found)
