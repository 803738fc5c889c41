"""Addresses, ports and interfaces. No job data passes through the sockets of this module."""

import ipaddress
import os
import socket
import ssl
from pathlib import Path
from typing import NamedTuple

from sf3d_jax.cluster.environment import COORDINATOR_VARIABLE
from sf3d_jax.errors import InputError

HANDSHAKE_TIMEOUT = 5.0  # s


class Endpoint(NamedTuple):
    address: str  # IPv4 or IPv6
    port: int

    def __str__(self) -> str:
        host = f"[{self.address}]" if self.family == socket.AF_INET6 else self.address
        return f"{host}:{self.port}"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.address else socket.AF_INET


def resolve_endpoint(host: str, port: int) -> Endpoint:
    """Resolve `host` to one address, in an order that is the same on every machine.

    Raise `OSError` if it does not resolve, and `InputError` if it is a wildcard address.
    """
    try:
        records = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise InputError(f"{COORDINATOR_VARIABLE}: {host!r} is not a valid host name") from None
    address = min(
        (ipaddress.ip_address(record[4][0]) for record in records),
        key=lambda ip: (ip.is_link_local, ip.is_loopback, ip.version, int(ip)),
    )
    if address.is_unspecified:
        raise InputError(
            f"{COORDINATOR_VARIABLE}: {host} is the wildcard address for all interfaces; "
            "expected an IP address of the machine of process 0"
        )
    return Endpoint(str(address), port)


def find_free_endpoint(endpoint: Endpoint) -> Endpoint:
    """Return `endpoint`, with a free port in place of port 0. Raise `OSError` if it is in use.

    gRPC binds with SO_REUSEPORT, so it would silently share a port with another job of the user.
    """
    with socket.create_server(endpoint, family=endpoint.family) as server:
        return Endpoint(endpoint.address, server.getsockname()[1])


def verify_coordinator(endpoint: Endpoint, credentials_file: Path, timeout: float) -> None:
    """Complete a TLS handshake with `endpoint`, or raise `OSError`.

    JAX's client reports a failed handshake only by aborting the process after its timeout.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # the only trusted certificate names no host
    context.load_verify_locations(credentials_file)
    context.load_cert_chain(credentials_file)
    context.set_alpn_protocols(["h2"])
    with socket.create_connection(endpoint, min(timeout, HANDSHAKE_TIMEOUT)) as connection:
        context.wrap_socket(connection).close()


def bypass_proxy(endpoint: Endpoint) -> None:
    """Exempt `endpoint` from `https_proxy`, which gRPC would use even on loopback."""
    exempt_hosts = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
    hosts = dict.fromkeys([*filter(None, exempt_hosts.split(",")), endpoint.address])
    os.environ["no_grpc_proxy"] = ",".join(hosts)  # noqa: SIM112


def find_source_address(endpoint: Endpoint) -> str:
    """Return the local address from which this machine reaches `endpoint`."""
    with socket.socket(endpoint.family, socket.SOCK_DGRAM) as datagram_socket:
        datagram_socket.connect(endpoint)  # selects a route and sends nothing
        return datagram_socket.getsockname()[0]


def find_interface(address: str) -> str:
    """Return the name of the network interface that has the local `address`."""
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    raise InputError(
        f"{COORDINATOR_VARIABLE}: is reached from {address}, which belongs to no network interface"
    )


def count_connections(endpoint: Endpoint) -> int:
    """Return the number of open TCP connections that this process has accepted at `endpoint`."""
    import psutil

    return sum(
        connection.status == psutil.CONN_ESTABLISHED and connection.laddr[1] == endpoint.port
        for connection in psutil.Process().net_connections("tcp")
    )
