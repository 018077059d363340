"""What backend="libfabric" needs."""

import ctypes
from contextlib import suppress
from ctypes.util import find_library

from ...ops.cluster import Cluster
from ...ops.loader import BuildError
from ...ops.settings import choose_backend
from ...ops.transports import FABRIC_ADVICE, load_fabric
from .finding import Finding, failure


def check() -> Finding:
    is_chosen, address = False, "127.0.0.1"
    with suppress(ValueError):  # the settings have a check of their own, and it needs no launcher
        is_chosen = choose_backend(None) == "libfabric"
        cluster = Cluster.describe()
        address = cluster.addresses[cluster.rank]
    if not is_chosen:
        found = "installed" if find_library("fabric") else f"not installed ({FABRIC_ADVICE})"
        return Finding("libfabric", f"{found}; PADDLE_COLLECTIVE_BACKEND=libfabric would use it")
    try:
        ask = load_fabric().pdc_fabric_providers
    except (BuildError, OSError):
        remedy = f"Install it with its headers: {FABRIC_ADVICE}."
        return failure("libfabric", "our transport cannot be built with it", remedy)
    ask.restype = ctypes.c_char_p
    if providers := ask(address.encode()).decode().split(",")[:-1]:
        return Finding("libfabric", f"providers for {address}: {', '.join(providers)}")
    remedy = "Unset FI_PROVIDER. For verbs or efa, install rdma-core, and check with `fi_info`."
    return failure("libfabric", f"it has no provider for {address}", remedy)
