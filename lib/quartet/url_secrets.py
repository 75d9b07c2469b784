"""Keeping a key in a URL's query out of files, logs and messages."""

import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "REDACTED"
_URL_WITH_QUERY = re.compile(r"https?://[^\s?]*\?\S+", re.IGNORECASE)
_PARAMETER = re.compile(r"(?<=[?&])([^=&]*=)?([^&]+)")
_SECRET_NAME = re.compile("auth|code|cred|jwt|key|pass|pw|secret|session|sig|token", re.IGNORECASE)
# A value this long is taken for a key, whatever its name. An `api-version` is shorter.
_SECRET_LENGTH = 20


def hide_secrets(text: str) -> str:
    """Replaces each value that may be a key in the queries of the text's URLs."""

    def hide(parameter: re.Match[str]) -> str:
        name, value = parameter[1] or "", parameter[2]
        secret = _SECRET_NAME.search(name) or len(value) >= _SECRET_LENGTH
        return name + HIDDEN if secret else parameter[0]

    return _URL_WITH_QUERY.sub(lambda url: _PARAMETER.sub(hide, url[0]), text)


def without_secrets(settings: Any) -> Any:
    """Returns a config's tables, with the keys hidden in each `url`."""
    if isinstance(settings, list):
        return list(map(without_secrets, settings))
    if not isinstance(settings, dict):
        return settings
    return {
        key: hide_secrets(value) if _is_url(key, value) else without_secrets(value)
        for key, value in settings.items()
    }


def urls_in(settings: Any) -> Iterator[str]:
    if isinstance(settings, list):
        for table in settings:
            yield from urls_in(table)
    elif isinstance(settings, dict):
        for key, value in settings.items():
            yield from [value] if _is_url(key, value) else urls_in(value)


def _is_url(key: str, value: object) -> bool:
    return key == "url" and isinstance(value, str)
