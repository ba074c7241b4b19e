"""Each run split over several hosts. Process 0 works through the study, and the rest follow it."""

import contextlib
import ipaddress
import logging
import os
import socket
from collections.abc import Iterator
from dataclasses import astuple, replace

import jax
import psutil

from datjax.errors import UserError
from datjax.study.execution.workspace import Workspace
from datjax.study.options import Hosts, Machine
from datjax.study.planning.plan import Plan
from datjax.study.store.spec import Run, StudySpec
from datjax.support.progress import hide_bars
from datjax.support.stopping import on_stop
from datjax.training import hosts
from datjax.training.loop import Diverged, Hooks, Training

log = logging.getLogger(__name__)

PATIENCE = 30  # seconds for which a process that has failed waits for the others
DETECTION_TIMEOUT = 300  # seconds for which a cluster may look for its coordinator, as in JAX
BIND_VARIABLE = "JAX_COORDINATOR_BIND_ADDRESS"


@contextlib.contextmanager
def connected(where: Hosts) -> Iterator[bool]:
    """Join the other processes for the block, and yield whether this is process 0."""
    jax.config.update("jax_enable_preemption_service", False)  # the engine attends to SIGTERM
    # Process 0 reaches each program through other callers than the rest do. With those written
    # into it the programs differ, and in JAX 0.12 their collectives then never meet.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # Only process 0 writes JAX's cache. Without a shared disk it alone would skip compiling on a
    # rerun, and the others would wait for its share of XLA's autotuning, for up to 24 hours.
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        _join(where)
    except ValueError as error:
        raise UserError(
            f"Cannot join the other processes: {error} Outside Slurm, Open MPI and Cloud TPU, "
            "give --coordinator, --processes and --rank."
        ) from None
    hosts.meet()
    if not hosts.leading():
        logging.getLogger("datjax").setLevel(logging.ERROR)
        hide_bars()
    with on_stop(jax.distributed.shutdown):  # a host whose coordinator has gone would abort
        yield hosts.leading()
    hosts.meet()
    jax.distributed.shutdown()


def _join(where: Hosts) -> None:
    """Start JAX's distributed runtime, whose coordinator would otherwise listen everywhere."""
    detection = None if None in astuple(where) else "deactivate"
    listen_on = os.environ.get(BIND_VARIABLE) or None
    if listen_on is None:
        where = _completed(where)
        if where.coordinator is not None:
            listen_on = _reachable(where.coordinator)
            where = replace(where, coordinator=listen_on)
            if where.rank == 0:
                _check_is_this_machine(listen_on)
    jax.distributed.initialize(
        where.coordinator,
        where.processes,
        where.rank,
        cluster_detection_method=detection,
        coordinator_bind_address=listen_on,
        shutdown_timeout_seconds=PATIENCE,
    )


def _completed(where: Hosts) -> Hosts:
    """Fill in what the user left out, as JAX would. It has no public way to ask beforehand."""
    where = replace(
        where, coordinator=where.coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    )
    if None not in astuple(where):
        return where
    try:
        from jax._src.clusters import ClusterEnv

        coordinator, processes, rank, _ = ClusterEnv.auto_detect_unset_distributed_params(
            where.coordinator, where.processes, where.rank, None, None, DETECTION_TIMEOUT
        )
    except (ImportError, AttributeError, TypeError):
        log.warning(
            "This JAX does not say where the coordinator is, so it may listen on all interfaces. "
            "Give --coordinator, --processes and --rank, or set %s.",
            BIND_VARIABLE,
        )
        return where
    return Hosts(coordinator, processes, rank)


def _reachable(coordinator: str) -> str:
    """Return the coordinator's address in a form that other hosts can reach too.

    Debian resolves a machine's own name to 127.0.1.1. Every process on such a machine uses its
    network address instead, which is where the other hosts' name servers send them.
    """
    host, _, port = coordinator.rpartition(":")
    addresses = _resolve(host)
    on_loopback = addresses and all(ipaddress.ip_address(ip).is_loopback for ip in addresses)
    if not on_loopback or host.strip("[]") in addresses or "localhost" in host:
        return coordinator
    candidates = _network_addresses()
    if len(candidates) > 1:
        raise UserError(
            f"On this machine {host} means {addresses[0]}, which other hosts cannot reach. Give "
            f"every host --coordinator ADDRESS:{port}, with the one of {', '.join(candidates)} "
            f"that they can reach, or set {BIND_VARIABLE}."
        )
    return f"{candidates[0]}:{port}" if candidates else coordinator


def _check_is_this_machine(coordinator: str) -> None:
    """Refuse an address on which this machine cannot listen, before JAX fails without a reason."""
    host, _, port = coordinator.rpartition(":")
    if not any(_can_listen_on(address) for address in _resolve(host)):
        raise UserError(
            f"Process 0 must listen on {coordinator}, and {host} is not this machine. If that "
            f"address is forwarded here, set {BIND_VARIABLE}=ADDRESS:{port} to one of its own."
        )


def _resolve(host: str) -> list[str]:
    """Return the IP addresses of a host, or none if its name is unknown."""
    try:
        entries = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(address[0]) for *_, address in entries]


def _network_addresses() -> list[str]:
    """Return the IPv4 addresses of this machine's working interfaces, apart from loopback."""
    working = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return [
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in working and entry.family == socket.AF_INET
        if not ipaddress.ip_address(entry.address).is_loopback
    ]


def _can_listen_on(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
            trial.bind((address, 0))
    except OSError:
        return False
    return True


def follow(plan: Plan, machine: Machine) -> None:
    """Compute this host's part of each run that process 0 names, until it names none."""
    if (study := hosts.from_leader()) is None:
        raise UserError("Process 0 could not start the study, and says why.")
    spec = StudySpec.model_validate_json(study)
    located = spec.model_copy(update={"data_dir": plan.spec.data_dir or spec.data_dir})
    workspace = Workspace(located, plan.plugins, machine, plan.sources)
    while order := hosts.from_leader():
        job, _ = workspace.job(Run.model_validate_json(order["run"]))
        with contextlib.suppress(Diverged):
            Training(job, Hooks()).run(order["until"])
