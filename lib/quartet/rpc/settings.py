"""What both ends of a connection agree on."""

import ipaddress
import os

from quartet.errors import InputError

TOKEN_VARIABLE = "QUARTET_TOKEN"
LEASE_KEY = "quartet-lease"
MAX_MESSAGE_BYTES = 256 << 20

# Pings are answered below Python, so a busy peer passes and a frozen or cut-off one does not.
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Batches are large: fewer frames, and fewer reads.
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.experimental.tcp_read_chunk_size", 1 << 20),
    ("grpc.experimental.tcp_min_read_chunk_size", 256 << 10),
]
CLIENT_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
]


def bearer(token: str) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),) if token else ()


def read_token(variable: str = TOKEN_VARIABLE) -> str:
    token = os.environ.get(variable, "").strip()
    if not token or not (token.isascii() and token.isprintable()):
        raise InputError(f"set {variable} to a secret, in ASCII, that caller and service share")
    return token


def loopback_host(address: str) -> str:
    """The host of HOST:PORT. Calls are not encrypted, so only loopback is accepted."""
    host, _, port = address.rpartition(":")
    if not host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise InputError(f"{address!r} should have the form HOST:PORT")
    host = "127.0.0.1" if host == "localhost" else host.strip("[]")
    try:
        if ipaddress.ip_address(host).is_loopback:
            return host
    except ValueError:
        pass
    raise InputError(f"{address} is not a loopback address, and calls are not encrypted")
