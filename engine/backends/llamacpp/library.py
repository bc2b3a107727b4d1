"""Loads llama.cpp, and asks it what it was built for."""

import ctypes
import importlib
import importlib.util
import os
import re
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import EngineError, InputError
from engine.kernels.codegen.target import host_features

ERROR_LEVEL = 4
GPU_KINDS = (1, 2)  # discrete and integrated, in ggml_backend_dev_type
# What llama.cpp calls the instructions that matter most, and what LLVM calls them.
INSTRUCTIONS = {"AVX2": "avx2", "AVX512": "avx512bw", "AVX512_VNNI": "avx512vnni", "NEON": "neon", "DOTPROD": "dotprod"}
P = ctypes.c_void_p
TEXT = ctypes.c_char_p
SIZE = ctypes.c_size_t
INT = ctypes.c_int
GGML_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "ggml_get_name": (P, P),
    "ggml_op_desc": (TEXT, P),
    "ggml_op_name": (TEXT, INT),
    "ggml_type_name": (TEXT, INT),
    "ggml_nbytes": (SIZE, P),
    "ggml_backend_tensor_get": (None, P, P, SIZE, SIZE),
    "ggml_backend_buffer_is_host": (ctypes.c_bool, P),
    "ggml_backend_buffer_get_usage": (INT, P),
    "ggml_backend_buffer_name": (TEXT, P),
    "ggml_backend_load_all_from_path": (None, TEXT),
    "ggml_backend_dev_count": (SIZE,),
    "ggml_backend_dev_get": (P, SIZE),
    "ggml_backend_dev_type": (INT, P),
    "ggml_backend_dev_description": (TEXT, P),
    "ggml_backend_dev_memory": (None, P, P, P),
}


class Device(NamedTuple):
    name: str
    memory_bytes: int


class Library:
    def __init__(self, api: Any) -> None:
        self.api, self.folder = api, Path(api.llama_cpp._base_path)
        self.errors: deque[str] = deque(maxlen=8)
        self.listener = api.llama_log_callback(self.log)
        api.llama_log_set(self.listener, None)
        # Where libllama's own handle does not reach the libraries that it links, as on Windows, they lie beside it.
        handles = [api.llama_cpp._lib, *(ctypes.CDLL(str(path)) for path in self.folder.glob("ggml*.dll"))]
        self.ggml: dict[str, Any] = {}
        for name, (result, *arguments) in GGML_FUNCTIONS.items():
            self.ggml[name] = (
                next((handle[name] for handle in handles if hasattr(handle, name)), None) or handles[0][name]
            )
            self.ggml[name].restype = result
            self.ggml[name].argtypes = arguments
        if not self.ggml["ggml_backend_dev_count"]():  # a build whose backends are plug-ins
            self.ggml["ggml_backend_load_all_from_path"](os.fsencode(self.folder))
        api.llama_backend_init()

    def log(self, level: int, text: bytes, _user: Any) -> None:
        if level == ERROR_LEVEL:
            self.errors.append(text.decode(errors="replace").strip())

    def first_error(self) -> str:
        said = next(iter(self.errors), "it gave no reason")
        self.errors = deque(maxlen=8)
        return re.sub(r"^(\w+: )+", "", said)[:300].rstrip(".")

    @property
    def version(self) -> str:
        own = self.api.llama_version().decode() if hasattr(self.api, "llama_version") else ""
        return f"{own} (llama-cpp-python {self.api.__version__})".strip()

    @property
    def features(self) -> str:
        return " ".join(re.findall(r"(\w+) = 1", self.api.llama_print_system_info().decode()))

    def instructions(self) -> tuple[str, tuple[str, ...]]:
        """The best that the build uses, and those of this processor that it lacks."""
        built = self.features.split()
        missing = tuple(
            name for name, feature in INSTRUCTIONS.items() if feature in host_features() and name not in built
        )
        return next((name for name in reversed(INSTRUCTIONS) if name in built), "scalar").lower().replace(
            "_", "-"
        ), missing

    def gpu(self) -> Device | None:
        devices = [self.ggml["ggml_backend_dev_get"](n) for n in range(self.ggml["ggml_backend_dev_count"]())]
        names, total_bytes = [], 0
        for device in (device for device in devices if self.ggml["ggml_backend_dev_type"](device) in GPU_KINDS):
            free, total = SIZE(), SIZE()
            self.ggml["ggml_backend_dev_memory"](device, ctypes.byref(free), ctypes.byref(total))
            names.append(self.ggml["ggml_backend_dev_description"](device).decode(errors="replace"))
            total_bytes += total.value
        return Device(", ".join(names), total_bytes) if names else None


@cache
def load_library(folder: str | None) -> Library:
    """A process can hold only one build."""
    if importlib.util.find_spec("llama_cpp") is None:
        raise InputError("The llama.cpp engine is not installed. In llmtop's checkout, run: pip install '.[llamacpp]'")
    if folder:
        os.environ["LLAMA_CPP_LIB_PATH"] = str(Path(folder).resolve())
    try:
        return Library(importlib.import_module("llama_cpp"))
    except (OSError, RuntimeError, AttributeError, ImportError) as error:
        remedy = "Use a shared build of the version that llama-cpp-python binds"
        raise EngineError(f"llama.cpp's library failed to load: {str(error).rstrip('.')}. {remedy}.") from None
