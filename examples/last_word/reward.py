def correct(prompt: str, response: str, label: str) -> float:
    """1 if the quoted word is the right one."""
    word, quote, _ = response.partition('"')
    return float(bool(quote) and word.rstrip(".") == label)
