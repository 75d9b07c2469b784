"""A small table per route, through which its ends find each other.

torch's TCPStore would do, but it is an open port without credentials, and it queries DNS.
"""

import secrets

from quartet.v1 import rendezvous_pb2, rendezvous_pb2_grpc


class Rendezvous(rendezvous_pb2_grpc.RendezvousServiceServicer):
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all routes, and shut out whoever knew of them."""
        self.token = secrets.token_hex(16)
        self._tables: dict[str, dict[str, bytes]] = {}

    async def Exchange(
        self, request: rendezvous_pb2.ExchangeRequest, context: object
    ) -> rendezvous_pb2.ExchangeResponse:
        table = self._tables.setdefault(request.route_id, {})
        table.update(request.entries)
        lacking = table.keys() - set(request.known) - set(request.entries)
        return rendezvous_pb2.ExchangeResponse(entries={key: table[key] for key in lacking})
