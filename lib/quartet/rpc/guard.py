"""What every call passes through: the token, the lease, its span, and errors as status codes."""

import asyncio
import contextlib
import errno
import hmac
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import grpc

from quartet import errors
from quartet.rpc.credentials import TOKEN_VARIABLE
from quartet.rpc.lease import Leases
from quartet.rpc.process import exit_now
from quartet.rpc.rendezvous import Rendezvous
from quartet.rpc.settings import LEASE_KEY
from quartet.telemetry.activity import activity
from quartet.telemetry.spans import remote_span

log = logging.getLogger(__name__)

_CODES = {
    errors.InputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.StateError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.NotLoadedError: grpc.StatusCode.NOT_FOUND,
    errors.EvictedError: grpc.StatusCode.ABORTED,
    errors.ForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
    errors.LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.DamagedError: grpc.StatusCode.DATA_LOSS,
}
# Only a new process recovers from these errors of CUDA and vLLM.
_INCURABLE = ("AcceleratorError", "EngineDeadError")
_DISCARD_SECONDS = 1
_OPEN = "/grpc.health.v1.Health/"
_RENDEZVOUS = "/quartet.v1.RendezvousService/"
_LEASED = ("/quartet.v1.RolloutService/", "/quartet.v1.TrainerService/")
# These count as work, and are traced.
_WORK = (*_LEASED, "/quartet.v1.Scor", "/quartet.v1.ReferenceService/", "/quartet.v1.ModelStore")


def _status(error: Exception, role: str) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, errors.QuartetError):
        codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
        return next(codes, grpc.StatusCode.INTERNAL), str(error)[:2000]
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return grpc.StatusCode.RESOURCE_EXHAUSTED, "the disk is full"
    # A dead vLLM has to be replaced, even if it died for lack of memory.
    if errors.lacks_memory(error) and type(error).__name__ != "EngineDeadError":
        return grpc.StatusCode.RESOURCE_EXHAUSTED, errors.out_of_memory(role)
    if type(error).__name__ in _INCURABLE:
        print(f"error: {errors.summary(error)}", file=sys.stderr)
        # The delay lets the caller get its reply.
        asyncio.get_running_loop().call_later(0.5, exit_now, 1)
        return grpc.StatusCode.UNAVAILABLE, errors.summary(error)
    return grpc.StatusCode.INTERNAL, errors.summary(error)


@dataclass(eq=False, repr=False)
class Guard(grpc.aio.ServerInterceptor):
    token: str
    leases: Leases | None = None
    rendezvous: Rendezvous | None = None
    role: str = ""
    ready: bool = False

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        if method.startswith(_OPEN):
            return await continuation(handler_call_details)
        metadata = {key: str(value) for key, value in handler_call_details.invocation_metadata}
        rendezvous = self.rendezvous if method.startswith(_RENDEZVOUS) else None
        given = metadata.get("authorization", "").encode()
        tokens = [self.token, *([rendezvous.token] if rendezvous else [])]
        if not any(hmac.compare_digest(given, f"Bearer {token}".encode()) for token in tokens):
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, f"wrong or missing {TOKEN_VARIABLE}")
        if not (self.ready or rendezvous):
            return _refusal(grpc.StatusCode.UNAVAILABLE, "it is still starting")
        leases = self.leases
        if leases and method.startswith(_LEASED) and metadata.get(LEASE_KEY) not in leases.runs:
            return _refusal(grpc.StatusCode.ABORTED, "the caller does not hold the lease")
        handler = await continuation(handler_call_details)
        return handler and _supervised(handler, method, metadata, self.role)


def _refusal(code: grpc.StatusCode, message: str) -> Any:
    # A streaming handler answers calls of every kind, and without reading their request.
    async def refuse(requests: object, context: Any) -> None:
        await context.abort(code, message)

    return grpc.stream_stream_rpc_method_handler(refuse)


@contextlib.contextmanager
def _observed(method: str, metadata: Mapping[str, str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if method.startswith(_WORK):
            span = stack.enter_context(remote_span(method[1:], metadata))
            span.set_attributes({"rpc.system.name": "grpc", "rpc.method": method[1:]})
            stack.enter_context(activity.working())
        try:
            yield
        except Exception:
            log.exception("%s failed", method)
            raise


async def _discard(requests: Any) -> None:
    """Drains the requests, since grpc.aio loses the status of a call that is still sending."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DISCARD_SECONDS):
            async for _ in requests:
                pass


def _supervised(handler: Any, method: str, metadata: Mapping[str, str], role: str) -> Any:
    streaming = (handler.request_streaming, handler.response_streaming)
    kind = "_".join("stream" if side else "unary" for side in streaming)
    behaviour = getattr(handler, kind)

    async def respond(request: object, context: Any) -> Any:
        try:
            with _observed(method, metadata):
                if not handler.response_streaming:
                    return await behaviour(request, context)
                # Writing, instead of yielding, closes the handler as soon as the caller goes away.
                async with contextlib.aclosing(behaviour(request, context)) as responses:
                    async for response in responses:
                        await context.write(response)
        except Exception as error:
            if handler.request_streaming:
                await _discard(request)
            await context.abort(*_status(error, role))

    return handler._replace(**{kind: respond})
