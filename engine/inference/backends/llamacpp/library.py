"""Loads llama.cpp, and asks it what it was built for."""

import ctypes
import importlib
import importlib.metadata
import importlib.util
import os
import re
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from llmtop.engine.common.errors import EngineError, InputError
from llmtop.engine.inference.backends.llamacpp.overrides import key_overrides
from llmtop.engine.inference.backends.llamacpp.params import (
    CONTEXT_DEFAULTS,
    MODEL_DEFAULTS,
    find_mismatch,
    with_spare_room,
)
from llmtop.engine.inference.backends.llamacpp.rpc import RemoteDevices, is_remote
from llmtop.engine.machine.instructions import best_instructions, unused_instructions
from llmtop.engine.model.file import ModelFile

FOLDER_VARIABLE = "LLAMA_CPP_LIB_PATH"  # llama-cpp-python loads libllama from there, and not its own.
BOUND_COMMITS = {"0.3.38": "f5e6915c2"}  # The llama.cpp of each llama-cpp-python, which only its changelog tells.
ERROR_LEVEL = 4  # in ggml_log_level
MAX_ERRORS = 8
MAX_ERROR_CHARACTERS = 300
# These three are from ggml_backend_dev_type.
DISCRETE_GPU = 1
INTEGRATED_GPU = 2
ACCELERATOR = 3
POINTER = ctypes.c_void_p
TEXT = ctypes.c_char_p
SIZE = ctypes.c_size_t
INT = ctypes.c_int
GGML_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "ggml_get_name": (POINTER, POINTER),
    "ggml_op_desc": (TEXT, POINTER),
    "ggml_op_name": (TEXT, INT),
    "ggml_type_name": (TEXT, INT),
    "ggml_nbytes": (SIZE, POINTER),
    "ggml_backend_tensor_get": (None, POINTER, POINTER, SIZE, SIZE),
    "ggml_backend_buffer_is_host": (ctypes.c_bool, POINTER),
    "ggml_backend_buffer_get_usage": (INT, POINTER),
    "ggml_backend_buffer_name": (TEXT, POINTER),
    "ggml_backend_buffer_get_size": (SIZE, POINTER),
    "ggml_backend_buffer_get_type": (POINTER, POINTER),
    "ggml_backend_buft_get_device": (POINTER, POINTER),
    "ggml_backend_register": (None, POINTER),
    "ggml_backend_reg_by_name": (POINTER, TEXT),
    "ggml_backend_load_all_from_path": (None, TEXT),
    "ggml_backend_dev_count": (SIZE,),
    "ggml_backend_dev_get": (POINTER, SIZE),
    "ggml_backend_dev_type": (INT, POINTER),
    "ggml_backend_dev_name": (TEXT, POINTER),
    "ggml_backend_dev_description": (TEXT, POINTER),
    "ggml_backend_dev_memory": (None, POINTER, POINTER, POINTER),
    "ggml_backend_dev_by_type": (POINTER, INT),
    "ggml_backend_dev_backend_reg": (POINTER, POINTER),
    "ggml_backend_reg_get_proc_address": (POINTER, POINTER, TEXT),
    "ggml_threadpool_params_init": (None, POINTER, INT),
}


class Device(NamedTuple):
    """One GPU, or several that are taken together."""

    name: str
    memory_bytes: int
    free_bytes: int
    cards: int = 1


class Library:
    """One build of llama.cpp. `api` is llama-cpp-python's module, and the rest is what that lacks or binds unsafely."""

    def __init__(self, api: Any) -> None:
        self.api = api
        self.folder = Path(api.llama_cpp._base_path)

        model_params = with_spare_room(api.llama_model_params)
        context_params = with_spare_room(api.llama_context_params)
        self.default_model_params = self.bind("llama_model_default_params", model_params)
        self.default_context_params = self.bind("llama_context_default_params", context_params)
        if os.environ.get(FOLDER_VARIABLE):
            self.check_defaults()
        self.load_from_file = self.bind("llama_model_load_from_file", POINTER, TEXT, model_params)
        self.init_from_model = self.bind("llama_init_from_model", POINTER, POINTER, context_params)
        self.attach_threadpool = self.bind("llama_attach_threadpool", None, POINTER, POINTER, POINTER)
        self.set_abort_callback = self.bind("llama_set_abort_callback", None, POINTER, POINTER, POINTER)

        self.no_devices = (POINTER * 1)()  # A list that ends at once. A model keeps its address.
        self.errors: deque[str] = deque(maxlen=MAX_ERRORS)
        self.listener = api.llama_log_callback(self.log)
        api.llama_log_set(self.listener, None)
        self.ggml = self.bind_ggml()
        if not self.ggml["ggml_backend_dev_count"]():  # a build whose backends are plug-ins
            self.ggml["ggml_backend_load_all_from_path"](os.fsencode(self.folder))
        api.llama_backend_init()
        self.remote = RemoteDevices(self.ggml)

    def connect(self, servers: str | None) -> None:
        """Add the devices of these RPC servers to those of the build."""
        if servers:
            self.remote.connect(servers)

    def bind(self, name: str, result: Any, *arguments: Any) -> Any:
        """Give a function of libllama with these types, and leave llama-cpp-python's own binding as it is."""
        function = self.api.llama_cpp._lib[name]
        function.restype = result
        function.argtypes = arguments
        return function

    def bind_ggml(self) -> dict[str, Any]:
        """Bind each of the GGML_FUNCTIONS, from whichever shared library has it."""
        libllama = self.api.llama_cpp._lib
        # Where libllama's own handle does not reach the libraries that it links, as on Windows, they lie beside it.
        handles = [libllama, *(ctypes.CDLL(str(path)) for path in self.folder.glob("ggml*.dll"))]
        functions = {}
        for name, (result, *arguments) in GGML_FUNCTIONS.items():
            owner = next((handle for handle in handles if hasattr(handle, name)), libllama)
            function = owner[name]  # If none has it, this raises the AttributeError that `load_library` explains.
            function.restype = result
            function.argtypes = arguments
            functions[name] = function
        return functions

    def check_defaults(self) -> None:
        """Refuse a build whose structs are laid out otherwise than llama-cpp-python's."""
        for params, defaults in (
            (self.default_model_params(), MODEL_DEFAULTS),
            (self.default_context_params(), CONTEXT_DEFAULTS),
        ):
            if mismatch := find_mismatch(params, defaults):
                raise wrong_version(str(self.folder), mismatch)

    def load_model(self, file: ModelFile, params: Any, *, use_gpu: bool) -> int:
        """Give the address of the loaded model, which the caller must free."""
        if not use_gpu:  # A GPU build would otherwise still send large batches to the device.
            params.devices = ctypes.addressof(self.no_devices)
        if not file.upstream_refuses:  # half repaired, such a file can make llama.cpp abort instead of failing
            params.kv_overrides = key_overrides(self.api, file)
        self.errors.clear()
        model: int | None = self.load_from_file(os.fsencode(file.paths[0]), params)
        if not model:
            remedy = "Update it, or use another file."
            if file.upstream_refuses:
                remedy = "Only Ollama's own build reads this file. Try --engine numpy, or a GGUF from Hugging Face."
            raise InputError(f"llama.cpp cannot load {file.path}: {self.first_error()}. {remedy}")
        return model

    def log(self, level: int, text: bytes, _user: Any) -> None:
        if level == ERROR_LEVEL:
            self.errors.append(text.decode(errors="replace").strip())

    def first_error(self) -> str:
        """Take the errors that llama.cpp has logged, and give the first, without its function's name."""
        said = next(iter(self.errors), "it gave no reason")
        self.errors = deque(maxlen=MAX_ERRORS)
        return re.sub(r"^(\w+: )+", "", said)[:MAX_ERROR_CHARACTERS].rstrip(".")

    @property
    def version(self) -> str:
        own = self.api.llama_version().decode() if hasattr(self.api, "llama_version") else ""
        return f"{own} (llama-cpp-python {self.api.__version__})".strip()

    @property
    def features(self) -> str:
        return " ".join(re.findall(r"(\w+) = 1", self.api.llama_print_system_info().decode()))

    def instructions(self) -> tuple[str, tuple[str, ...]]:
        """Name the best instruction set that the build uses, and those of this processor that it lacks."""
        built = self.features.split()
        return best_instructions(built), unused_instructions(built)

    def devices(self) -> list[int]:
        return [self.ggml["ggml_backend_dev_get"](n) for n in range(self.ggml["ggml_backend_dev_count"]())]

    def has_accelerator(self) -> bool:
        """Tell whether a backend such as BLAS takes nodes from the CPU backend, even with no layer on a GPU."""
        return any(self.ggml["ggml_backend_dev_type"](device) == ACCELERATOR for device in self.devices())

    def name_of(self, device: int) -> str:
        """Give ggml's name for a device, such as CUDA0."""
        return str(self.ggml["ggml_backend_dev_name"](device).decode(errors="replace"))

    def description_of(self, device: int) -> str:
        """Give a card's name, or a remote device's address."""
        return str(self.ggml["ggml_backend_dev_description"](device).decode(errors="replace"))

    def gpus(self) -> list[int]:
        """List the GPUs that llama.cpp uses. It takes an integrated GPU only if this machine has no other."""
        devices = self.devices()
        kind_of = self.ggml["ggml_backend_dev_type"]
        discrete = [device for device in devices if kind_of(device) == DISCRETE_GPU]
        integrated = [device for device in devices if kind_of(device) == INTEGRATED_GPU]
        if any(not is_remote(self.name_of(device)) for device in discrete):
            return discrete
        return discrete + integrated[:1]  # Several backends can each list the same integrated GPU.

    def describe(self, device: int) -> Device:
        """Ask a device for its memory, which can make its driver start up and take some."""
        free = SIZE()
        total = SIZE()
        self.ggml["ggml_backend_dev_memory"](device, ctypes.byref(free), ctypes.byref(total))
        return Device(self.description_of(device), memory_bytes=total.value, free_bytes=free.value)

    def gpu(self) -> Device | None:
        """Describe the GPUs that llama.cpp uses, as one."""
        cards = [self.describe(device) for device in self.gpus()]
        if not cards:
            return None
        return Device(
            name=", ".join(card.name for card in cards),
            memory_bytes=sum(card.memory_bytes for card in cards),
            free_bytes=sum(card.free_bytes for card in cards),
            cards=len(cards),
        )


def needed_version() -> str:
    bindings = importlib.metadata.version("llama-cpp-python")
    if bindings in BOUND_COMMITS:
        return f"commit {BOUND_COMMITS[bindings]}, which llama-cpp-python {bindings} binds"
    return f"the commit that the changelog of llama-cpp-python {bindings} names"


def wrong_version(folder: str, evidence: str) -> EngineError:
    return EngineError(
        f"The llama.cpp in {folder} is another version ({evidence}). Build {needed_version()}, "
        "or profile this build with `llmtop run -- llama-server ...`."
    )


@cache
def load_library(folder: str | None) -> Library:
    """Load the build in `folder`, or else llama-cpp-python's own. A process can hold only one build."""
    if importlib.util.find_spec("llama_cpp") is None:
        raise InputError("The llama.cpp engine is not installed. In llmtop's checkout, run: pip install '.[llamacpp]'")
    if folder:
        os.environ[FOLDER_VARIABLE] = str(Path(folder).resolve())
    other_build = os.environ.get(FOLDER_VARIABLE)
    try:
        return Library(importlib.import_module("llama_cpp"))
    except (OSError, RuntimeError, AttributeError, ImportError) as error:
        cause = str(error).rstrip(".")
        if other_build and isinstance(error, AttributeError):  # This is how ctypes reports a missing function.
            raise wrong_version(other_build, cause.removeprefix(other_build).lstrip(os.sep)) from None
        if other_build:
            remedy = f"Give the folder of a shared build of {needed_version()}"
        else:
            remedy = "Install llama-cpp-python again"
        raise EngineError(f"llama.cpp's library failed to load: {cause}. {remedy}.") from None
