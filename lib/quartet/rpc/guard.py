"""What every call passes through: the token, the lease, and exceptions as status codes."""

import contextlib
import errno
import hmac
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from quartet import errors
from quartet.rpc.lease import Lease
from quartet.rpc.rendezvous import Rendezvous
from quartet.rpc.settings import LEASE_KEY, TOKEN_VARIABLE

log = logging.getLogger(__name__)

_CODES = {
    errors.InputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.StateError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.NotLoadedError: grpc.StatusCode.NOT_FOUND,
    errors.ForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
    errors.DamagedError: grpc.StatusCode.DATA_LOSS,
}
_OPEN = "/grpc.health.v1.Health/"
_RENDEZVOUS = "/quartet.v1.RendezvousService/"
_LEASED = ("/quartet.v1.RolloutService/", "/quartet.v1.TrainerService/")


def _status(error: Exception) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, errors.QuartetError):
        return _CODES.get(type(error), grpc.StatusCode.INTERNAL), str(error)[:2000]
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return grpc.StatusCode.RESOURCE_EXHAUSTED, "the disk is full"
    return grpc.StatusCode.INTERNAL, errors.summary(error)


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, token: str, lease: Lease | None, rendezvous: Rendezvous | None) -> None:
        self._token = token
        self._rendezvous = rendezvous
        self._lease = lease

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        if method.startswith(_OPEN):
            return await continuation(handler_call_details)
        metadata = dict(handler_call_details.invocation_metadata)
        token = self._token
        if self._rendezvous and method.startswith(_RENDEZVOUS):
            token = self._rendezvous.token
        if not hmac.compare_digest(
            str(metadata.get("authorization")).encode(), f"Bearer {token}".encode()
        ):
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, f"wrong or missing {TOKEN_VARIABLE}")
        if self._lease and method.startswith(_LEASED):
            held = self._lease.current
            if held is None or metadata.get(LEASE_KEY) != held:
                return _refusal(grpc.StatusCode.ABORTED, "the caller does not hold the lease")
        handler = await continuation(handler_call_details)
        return handler and _with_status_codes(handler, method)


def _refusal(code: grpc.StatusCode, message: str) -> Any:
    # A streaming handler answers calls of every kind, and without reading their request.
    async def refuse(requests: object, context: Any) -> None:
        await context.abort(code, message)

    return grpc.stream_stream_rpc_method_handler(refuse)


def _with_status_codes(handler: Any, method: str) -> Any:
    streaming = (handler.request_streaming, handler.response_streaming)
    kind = "_".join("stream" if side else "unary" for side in streaming)
    behaviour = getattr(handler, kind)

    async def fail(context: Any, error: Exception) -> None:
        log.error("%s failed", method, exc_info=error)
        await context.abort(*_status(error))

    async def respond(request: object, context: Any) -> Any:
        try:
            return await behaviour(request, context)
        except Exception as error:
            await fail(context, error)

    async def stream(request: object, context: Any) -> None:
        # Writing here, instead of yielding, closes the handler as soon as the caller goes away.
        responses: AsyncIterator[Any] = behaviour(request, context)
        try:
            async with contextlib.aclosing(responses):  # type: ignore[type-var]
                async for response in responses:
                    await context.write(response)
        except Exception as error:
            await fail(context, error)

    return handler._replace(**{kind: stream if handler.response_streaming else respond})
