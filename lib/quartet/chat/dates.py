"""A template such as Llama 3.2's writes today's date. Within a run, that must not change."""

import functools
import json
import string
from datetime import datetime

# transformers passes no functions to a template, so a macro stands in for this one.
_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% for text in format.split('%%') %}"
    "{{ '%' if not loop.first }}{% for part in text.split('%') %}"
    "{% set size = 1 if part[:1].isalpha() else 2 %}"
    "{{ part if loop.first else DIRECTIVES[part[:size]] ~ part[size:] }}"
    "{% endfor %}{% endfor %}{% endmacro %}\n"
)


@functools.lru_cache
def dated(template: str, date: datetime) -> str:
    """Returns a template that always writes this date in place of today's."""
    if "strftime_now" not in template:
        return template
    names = [flag + letter for flag in ("", *"-_0^") for letter in string.ascii_letters]
    values = json.dumps({name: date.strftime(f"%{name}") for name in names}, ensure_ascii=False)
    return _DATE_MACRO.replace("DIRECTIVES", values) + template
