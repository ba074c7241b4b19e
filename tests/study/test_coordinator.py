"""Where the coordinator of several hosts listens. Clusters, names and interfaces are mocks."""

import socket
import subprocess
import sys
from types import SimpleNamespace

import jax
import psutil
import pytest
from jax._src import clusters

from datjax.errors import UserError
from datjax.study.launch import on_several_hosts
from datjax.study.launch.on_several_hosts import Hosts
from tests.study.slurm import free_port

NAMES = {"node1": "192.0.2.1", "debian": "127.0.1.1", "localhost": "127.0.0.1"}


@pytest.fixture
def join(monkeypatch):
    """Return the addresses that JAX is told to call and to listen on. Nothing is opened."""

    def resolve(host, *_, **__):
        if host == "unknown":
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (NAMES.get(host, host), 0))]

    def join(*where, interfaces=("192.0.2.1",)):
        own = ("127.0.0.1", "127.0.1.1", *interfaces)
        entries = {one: [SimpleNamespace(family=socket.AF_INET, address=one)] for one in own}
        states = {one: SimpleNamespace(isup=True) for one in own}
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
        monkeypatch.setattr(psutil, "net_if_stats", lambda: states)
        monkeypatch.setattr(on_several_hosts, "_can_listen_on", own.__contains__)
        on_several_hosts._join(Hosts(*where))
        (coordinator, *_), options = calls.pop()
        return coordinator, options["coordinator_bind_address"]

    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append((a, k)))
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(clusters.ClusterEnv, "_cluster_types", [])  # so that no real one is asked
    for name in ("BIND_ADDRESS", "ADDRESS", "PORT"):
        monkeypatch.delenv(f"JAX_COORDINATOR_{name}", raising=False)
    return join


@pytest.mark.parametrize("host", ["node1", "192.0.2.1", "localhost", "127.0.0.1"])
def test_process_0_listens_on_the_coordinators_address(join, host):
    assert join(f"{host}:80", 2, 0) == (f"{host}:80", f"{host}:80")


def test_jaxs_variables_are_respected(join, monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", "node1:80")
    assert join(None, 2, 0) == ("node1:80", "node1:80")
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "[::]:81")
    assert join("debian:80", 2, 0) == ("debian:80", "[::]:81")


def test_a_name_that_means_loopback_gives_way_to_the_network_address(join):
    assert join("debian:80", 2, 0) == ("192.0.2.1:80", "192.0.2.1:80")
    assert join("debian:80", 2, 1)[0] == "192.0.2.1:80"  # a second process on that machine
    assert join("debian:80", 2, 0, interfaces=()) == ("debian:80", "debian:80")
    with pytest.raises(UserError, match=r"127\.0\.1\.1.*192\.0\.2\.1, 192\.0\.2\.2"):
        join("debian:80", 2, 0, interfaces=("192.0.2.1", "192.0.2.2"))


@pytest.mark.parametrize("host", ["192.0.2.9", "unknown"])
def test_only_process_0_must_have_the_address(join, host):
    assert join(f"{host}:80", 2, 1)[0] == f"{host}:80"
    with pytest.raises(UserError, match=r"not this machine.*JAX_COORDINATOR_BIND_ADDRESS"):
        join(f"{host}:80", 2, 0)


def test_the_address_that_jax_detects_is_used(join):
    cluster = SimpleNamespace(
        __name__="Mock",
        opt_in_only_method=False,
        is_env_present=lambda: True,
        get_coordinator_address=lambda **_: "node1:8476",
        get_process_count=lambda: 2,
        get_process_id=lambda: 0,
        get_local_process_id=lambda: None,
    )
    clusters.ClusterEnv._cluster_types.append(cluster)
    assert join() == ("node1:8476", "node1:8476")


def test_slurms_first_node_is_the_coordinator(join, monkeypatch):
    clusters.ClusterEnv._cluster_types.append(clusters.SlurmCluster)
    variables = {"JOB_ID": 7, "STEP_NODELIST": "node[1-2]", "NTASKS": 2, "PROCID": 0, "LOCALID": 0}
    for name, value in (variables | {"STEP_NUM_NODES": 2}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("JAX_COORDINATOR_PORT", "80")
    assert join() == ("node1:80", "node1:80")


def test_a_jax_that_hides_its_detection_still_joins_with_a_warning(join, monkeypatch, caplog):
    monkeypatch.setattr(on_several_hosts.log, "handlers", [caplog.handler])
    monkeypatch.delattr(clusters, "ClusterEnv")
    assert join() == (None, None)
    assert "all interfaces" in caplog.text


LISTENING = """
import os, sys
import jax, psutil
from datjax.study.launch.on_several_hosts import Hosts, _join

os.environ.pop("JAX_COORDINATOR_BIND_ADDRESS", None)
_join(Hosts(f"127.0.0.1:{sys.argv[1]}", 1, 0))
for one in psutil.Process().net_connections():
    if one.status == psutil.CONN_LISTEN:
        print(one.laddr.ip.removeprefix("::ffff:"), one.laddr.port)
jax.distributed.shutdown()
"""


@pytest.mark.slow
def test_the_real_socket_is_on_loopback_alone():
    port = str(free_port())
    ran = subprocess.run([sys.executable, "-c", LISTENING, port], capture_output=True, text=True)
    assert ran.stdout.split() == ["127.0.0.1", port], ran.stderr
