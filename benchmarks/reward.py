import time
import zlib


def checksum(prompt, response, label=None):
    """A reward that costs nothing, and differs within every group."""
    return zlib.crc32(response.encode()) / 2**32


def slow_evens(prompt, response, label=None):
    """The share of even words, from a grader that takes 20 ms."""
    time.sleep(0.02)
    words = response.split()
    return sum(int(word[1:]) % 2 == 0 for word in words) / max(1, len(words))
