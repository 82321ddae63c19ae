"""Connection to a Dask cluster."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import bpfast
from bpfast.errors import InputError, import_optional

if TYPE_CHECKING:
    from distributed import Client

CONNECT_TIMEOUT_SECONDS = 5  # For the scheduler to respond, and again for a first worker to join.
LOOPBACK_ADDRESS = "127.0.0.1:0"  # Even without a dashboard, Dask would serve on every interface.
VERSION_ATTRIBUTE = "bpfast:__version__"


@contextmanager
def connect_client(address: str | None) -> Iterator[Client]:
    """Yield a client for `address`. Without one, use the current client, or else local threads."""
    distributed = import_optional("distributed", "dask")
    with ExitStack() as stack:
        if address is not None:
            try:
                client = distributed.Client(
                    address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
                )
            except (OSError, ValueError) as error:
                raise InputError(
                    f"no Dask scheduler responds at {address} ({error}). "
                    "Check the address, and that the scheduler is running"
                ) from None
            stack.callback(client.close)
        else:
            try:
                client = distributed.get_client()
            except ValueError:
                client = distributed.Client(
                    processes=False,
                    set_as_default=False,
                    dashboard_address=LOOPBACK_ADDRESS,
                    worker_dashboard_address=LOOPBACK_ADDRESS,
                    scheduler_kwargs={"dashboard": False},
                )
                stack.callback(client.close)
        _require_same_version(client)
        yield client


def _require_same_version(client: Client) -> None:
    try:
        client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_SECONDS)
    except TimeoutError:
        raise InputError("the Dask cluster has no workers. Start some with `dask worker`") from None
    versions = client.run(pkgutil.resolve_name, VERSION_ATTRIBUTE, on_error="return")
    try:
        versions["of the scheduler"] = client.run_on_scheduler(
            pkgutil.resolve_name, VERSION_ATTRIBUTE
        )
    except ImportError as error:
        versions["of the scheduler"] = error
    for process, version in versions.items():
        if version != bpfast.__version__:
            installed = f"bpfast {version}" if isinstance(version, str) else "no bpfast"
            raise InputError(
                f"the Dask process {process} has {installed}. "
                f"Install bpfast {bpfast.__version__} there"
            )
