import zlib


def checksum(prompt, response, label=None):
    """A reward that costs nothing, and differs within every group."""
    return zlib.crc32(response.encode()) / 2**32
