"""An OTLP receiver over gRPC."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


@dataclass
class Span:
    service: str
    name: str
    trace: str
    id: bytes
    parent: bytes
    attributes: dict


class _Inbox(list):
    def __init__(self, reply):
        self.reply = reply

    def Export(self, request, context):
        self.append(request)
        return self.reply


class Receiver:
    def __init__(self):
        self._traces = _Inbox(trace_service_pb2.ExportTraceServiceResponse())
        self._metrics = _Inbox(metrics_service_pb2.ExportMetricsServiceResponse())

    @contextlib.contextmanager
    def serving(self):
        """Yields the value for OTEL_EXPORTER_OTLP_ENDPOINT."""
        server = grpc.server(ThreadPoolExecutor(4))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self._traces, server)
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(self._metrics, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.stop(None).wait()

    @property
    def bytes(self):
        return b"".join(request.SerializeToString() for request in [*self._traces, *self._metrics])

    @property
    def spans(self):
        return [
            Span(
                attributes(source.resource)["service.name"],
                span.name.removeprefix("quartet.v1."),
                span.trace_id.hex(),
                span.span_id,
                span.parent_span_id,
                attributes(span),
            )
            for request in self._traces
            for source in request.resource_spans
            for scope in source.scope_spans
            for span in scope.spans
        ]

    @property
    def metrics(self):
        """The last value of each, by service, name and the values of its attributes."""
        return {
            (
                attributes(source.resource)["service.name"],
                metric.name,
                *attributes(point).values(),
            ): (getattr(point, point.WhichOneof("value")))
            for request in self._metrics
            for source in request.resource_metrics
            for scope in source.scope_metrics
            for metric in scope.metrics
            for point in getattr(metric, metric.WhichOneof("data")).data_points
        }
