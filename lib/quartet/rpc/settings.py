"""What both ends of a connection agree on."""

PROTOCOL_VERSION = 2
LEASE_KEY = "quartet-lease"
MAX_MESSAGE_BYTES = 256 << 20
MAX_CALLS = 4096
# After SIGTERM, a service goes on for this long for the runs that use it.
DRAIN_SECONDS = 300
MAX_BATCH_MIB = 16384

# Pings are answered below Python, so a busy peer passes and a frozen or cut-off one does not.
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 100),
    # Batches are large, so large frames and reads make them cheaper.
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


def silence_options(seconds: float) -> list[tuple[str, int]]:
    """Returns channel options that give up on a peer that has been silent for so long."""
    third = int(min(seconds, 1e6) * 1000 / 3)
    return [
        ("grpc.keepalive_time_ms", third),
        ("grpc.keepalive_timeout_ms", 2 * third),
        ("grpc.http2.ping_timeout_ms", 2 * third),
    ]
