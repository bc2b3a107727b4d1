"""What differs between processors: the spin loop's hint, the detection of dot products, and the note without them."""

import platform
import re
from contextlib import closing

import numpy as np
import pytest
from llvmlite import binding

from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.backends import open_backend
from llmtop.engine.kernels.codegen import target
from llmtop.engine.kernels.codegen.compiler import optimized, target_machine
from llmtop.engine.kernels.pool import serve
from llmtop.engine.machine import instructions as arm
from llmtop.engine.model.file import ModelFile


@pytest.mark.parametrize(
    ("level", "triple", "instruction"),
    [
        ("neon-dotprod", "aarch64-unknown-linux-gnu", "yield"),
        ("neon-dotprod", "arm64-apple-darwin", "yield"),
        ("portable", "aarch64-unknown-linux-gnu", "yield"),
        ("avx2", "x86_64-unknown-linux-gnu", "pause"),
    ],
)
def test_the_spin_loop_tells_the_core(level, triple, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    chosen = target.level_target(level, triple)
    try:
        machine = target_machine(chosen)
    except RuntimeError:
        pytest.skip(f"This llvmlite cannot compile for {triple}.")
    module = optimized(serve(np.zeros((2, 2), np.int64)).code.build("serve", chosen), machine)
    assert re.search(rf"^\s+{instruction}$", machine.emit_assembly(module), re.MULTILINE)


@pytest.fixture
def arm_host(monkeypatch):
    """An Arm processor of which LLVM lists no features."""
    monkeypatch.delenv("LLMTOP_ISA", raising=False)
    monkeypatch.setattr(binding, "get_process_triple", lambda: "aarch64-unknown-unknown")
    monkeypatch.setattr(binding, "get_host_cpu_features", dict)
    monkeypatch.setattr(target, "host_features", target.host_features.__wrapped__)


@pytest.mark.usefixtures("arm_host")
@pytest.mark.parametrize(
    ("system", "answer", "level"),
    [
        ("Darwin", {"hw.optional.arm.FEAT_DotProd": 1}, "neon-dotprod"),
        ("Darwin", {}, "portable"),
        ("Linux", 0x10119FFF, "neon-dotprod"),  # a Neoverse N1
        ("Linux", 0x887, "portable"),  # a Cortex-A72, as in a Raspberry Pi 4
        ("Windows", {19, 43}, "neon-dotprod"),
        ("Windows", {19}, "portable"),
        ("FreeBSD", None, "portable"),
    ],
)
def test_the_system_tells_of_dot_products(monkeypatch, system, answer, level):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(arm, "sysctl_count", lambda name: answer.get(name, 0))
    monkeypatch.setattr(arm, "linux_hwcaps", lambda: answer)
    monkeypatch.setattr(arm, "windows_has", lambda feature: feature in answer)
    assert target.host_target().name == level


@pytest.mark.parametrize(
    ("asked", "kernels", "is_told"), [("", "vector", True), ("portable", "vector", False), ("", "reference", False)]
)
def test_portable_kernels_are_announced_unless_asked_for(tiny, monkeypatch, asked, kernels, is_told):
    monkeypatch.setenv("LLMTOP_ISA", asked)
    monkeypatch.setattr(target, "host_features", frozenset)
    with closing(open_backend(ModelFile(tiny), Settings(threads=1, context=32, kernels=kernels))) as backend:
        assert ["portable kernels run" in note for note in backend.info.notes] == ([True] if is_told else [])
