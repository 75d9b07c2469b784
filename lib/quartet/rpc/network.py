"""Addresses, and the interfaces that they belong to."""

import ipaddress
import os
import socket
from pathlib import Path

import psutil

from quartet.errors import InputError

_WILDCARDS = ("0.0.0.0", "::")


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    digits = port.isascii() and port.isdigit() and len(port) <= 5
    if not host or set(host) & set("/@, ") or not digits or int(port) > 65535:
        raise InputError(f"{address!r} should have the form HOST:PORT")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Decides by the host's spelling alone, since what another name resolves to can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def resolve(host: str) -> list[str]:
    """Returns the host's IPv4 addresses or, if it has none, its IPv6 ones."""
    try:
        ips = {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    except (socket.gaierror, UnicodeError):
        return []
    return sorted([ip for ip in ips if ":" not in ip] or ips)


def own_host_towards(ip: str) -> str:
    """Returns this machine's address on the route to `ip`. No packet is sent."""
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM) as udp:
        udp.connect((ip, 1))
        return str(udp.getsockname()[0])


def interface_of(host: str) -> str:
    """Returns the interface through which a listener on `host` is reached."""
    loopback, addresses = socket.if_indextoname(1), psutil.net_if_addrs()
    if host not in _WILDCARDS:
        ips = resolve(host)
        owners = (name for name, bound in addresses.items() if any(a.address in ips for a in bound))
        return next(owners, loopback)
    outward = [
        name
        for name, bound in addresses.items()
        if name != loopback and any(a.family == socket.AF_INET for a in bound)
    ]
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines())
    default = [route[0] for route in routes if route[1] == "00000000"]
    if len(outward) > 1 and not default:
        raise InputError(f"choose one of {', '.join(outward)} with --interface")
    return [*default, *outward, loopback][0]


def bind_collectives(host: str, interface: str | None) -> None:
    """Sets the interface of gloo and NCCL, which would listen on the first outward one."""
    if interface is not None and interface not in psutil.net_if_addrs():
        raise InputError(f"--interface must be one of {', '.join(psutil.net_if_addrs())}")
    for variable, prefix in (("GLOO_SOCKET_IFNAME", ""), ("NCCL_SOCKET_IFNAME", "=")):
        if interface or variable not in os.environ:
            # Without the `=`, NCCL takes the name as a prefix.
            os.environ[variable] = prefix + (interface or interface_of(host))
