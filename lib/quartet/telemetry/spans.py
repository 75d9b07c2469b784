"""Spans. They hold numbers and names, and never a prompt's, a response's or an error's text."""

import contextlib
from collections.abc import Iterator, Mapping

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode

Value = str | int | float

_tracer = trace.get_tracer("quartet")


@contextlib.contextmanager
def within(current: Span, *, end: bool = True) -> Iterator[Span]:
    with trace.use_span(current, end, record_exception=False, set_status_on_exception=False):
        try:
            yield current
        except Exception as error:
            current.set_status(StatusCode.ERROR, type(error).__name__)
            raise


def span(name: str, **attributes: Value) -> contextlib.AbstractContextManager[Span]:
    return within(_tracer.start_span(name, attributes=_named(attributes)))


def new_trace(name: str) -> Span:
    return _tracer.start_span(name, Context())


def remote_span(name: str, carrier: Mapping[str, str]) -> contextlib.AbstractContextManager[Span]:
    return within(_tracer.start_span(name, propagate.extract(carrier), SpanKind.SERVER))


def carrier() -> dict[str, str]:
    """Returns the metadata with which another process can continue the current trace."""
    fields: dict[str, str] = {}
    propagate.inject(fields)
    return fields


def note(**attributes: Value) -> None:
    trace.get_current_span().set_attributes(_named(attributes))


def _named(attributes: Mapping[str, Value]) -> dict[str, Value]:
    return {f"quartet.{name}": value for name, value in attributes.items()}
