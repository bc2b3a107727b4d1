"""Adds the devices of other machines to llama.cpp, as its own flag `--rpc` does."""

import ctypes
import re
from collections.abc import Mapping
from typing import Any

from llmtop.engine.common.errors import InputError

MAX_SERVERS = 16  # GGML_RPC_MAX_SERVERS
MAX_PORT = 65535
ADD_SERVER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)


def is_remote(device: str) -> bool:
    """Tell by ggml's name for a device whether an RPC server has it."""
    return device.startswith("RPC")


def parse_servers(servers: str) -> list[str]:
    """Split the value of --rpc into addresses, and check their form."""
    addresses = list(dict.fromkeys(address.strip() for address in servers.split(",")))
    for address in addresses:
        match = re.fullmatch(r"[\w.-]+:(\d{1,5})", address, re.ASCII)
        if not match or not 0 < int(match[1]) <= MAX_PORT:
            raise InputError(f"--rpc cannot use {address!r}. Give HOST:PORT, such as 192.168.1.5:50052.")
    if len(addresses) > MAX_SERVERS:
        raise InputError(f"--rpc takes at most {MAX_SERVERS} servers. Give fewer.")
    return addresses


class RemoteDevices:
    """The RPC servers that ggml's registry holds. They stay in it until the process ends."""

    def __init__(self, ggml: Mapping[str, Any]) -> None:
        self.ggml = ggml
        self.connected: set[str] = set()

    def connect(self, servers: str) -> None:
        """Register the devices of each server that is not yet known."""
        addresses = parse_servers(servers)
        backend = self.ggml["ggml_backend_reg_by_name"](b"RPC")
        if not backend:
            raise InputError(
                "This llama.cpp has no RPC backend. Leave out --rpc, or give --library a build with -DGGML_RPC=ON."
            )
        add_server = ADD_SERVER(self.ggml["ggml_backend_reg_get_proc_address"](backend, b"ggml_backend_rpc_add_server"))
        for address in addresses:
            if address in self.connected:
                continue
            devices = add_server(address.encode())
            if not devices:
                raise InputError(
                    f"No RPC server of this llama.cpp's version answers at {address}. Start its ggml-rpc-server there."
                )
            self.ggml["ggml_backend_register"](devices)
            self.connected.add(address)
