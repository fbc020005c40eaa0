"""An OTLP receiver on a real socket, that keeps what it accepts and misbehaves on request."""

import gzip
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass
class Reply:
    status: int | str = 200
    """An HTTP status, or the name of a gRPC code."""
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    after: threading.Event | None = None


@dataclass
class Request:
    path: str
    headers: dict
    body: bytes
    accepted: bool
    time: float = field(default_factory=time.monotonic)


def attributes(message):
    def plain(value):
        kind = value.WhichOneof("value")
        if kind == "array_value":
            return [plain(each) for each in value.array_value.values]
        return getattr(value, kind)

    return {pair.key: plain(pair.value) for pair in message.attributes}


class Receiver:
    """Answers with `replies` in turn, and with `otherwise` after them."""

    def __init__(self, *replies, protocol="http/protobuf", otherwise=None, tls=None, port=0):
        self.replies, self.otherwise, self.requests = list(replies), otherwise or Reply(), []
        serve = self._serve_grpc if protocol == "grpc" else self._serve_http
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{serve(port, tls)}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def resource_spans(self):
        requests = map(ExportTraceServiceRequest.FromString, self._bodies("trace"))
        return [each for request in requests for each in request.resource_spans]

    def spans(self):
        scopes = [scope for each in self.resource_spans() for scope in each.scope_spans]
        return [span for scope in scopes for span in scope.spans]

    def inferences(self):
        found = [span for span in self.spans() if span.name.startswith("inference ")]
        return sorted(found, key=lambda span: span.start_time_unix_nano)

    def children(self, parent):
        return [span for span in self.spans() if span.parent_span_id == parent.span_id]

    def resource_metrics(self):
        requests = map(ExportMetricsServiceRequest.FromString, self._bodies("metrics"))
        return [each for request in requests for each in request.resource_metrics]

    def points(self, name):
        """Every data point of a metric, in the order of arrival."""
        return [
            point
            for resource in self.resource_metrics()
            for scope in resource.scope_metrics
            for metric in scope.metrics
            if metric.name == name
            for point in getattr(metric, metric.WhichOneof("data")).data_points
        ]

    def resource_logs(self):
        requests = map(ExportLogsServiceRequest.FromString, self._bodies("logs"))
        return [each for request in requests for each in request.resource_logs]

    def _bodies(self, signal):
        return [each.body for each in self.requests if each.accepted and signal in each.path]

    def _reply(self, path, headers, body):
        reply = self.replies.pop(0) if self.replies else self.otherwise
        self.requests.append(Request(path, headers, body, reply.status == 200))
        if reply.after is not None:
            reply.after.wait(60)
        return reply

    def _serve_http(self, port, tls):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                headers = {name.lower(): value for name, value in self.headers.items()}
                body = self.rfile.read(int(headers["content-length"]))
                if headers.get("content-encoding") == "gzip":
                    body = gzip.decompress(body)
                reply = receiver._reply(self.path, headers, body)
                self.send_response(reply.status)
                for header in ({"Content-Type": "application/x-protobuf"} | reply.headers).items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply.body)

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        server.handle_error = lambda *_: None  # the exporter hangs up on a slow receiver
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port

    def _serve_grpc(self, port, tls):
        import grpc

        receiver = self

        class Handler(grpc.GenericRpcHandler):
            def service(self, call):
                def export(body, context):
                    reply = receiver._reply(call.method, dict(call.invocation_metadata), body)
                    if reply.status != 200:
                        context.set_trailing_metadata(tuple(reply.headers.items()))
                        context.abort(grpc.StatusCode[reply.status], "as the test asked")
                    return reply.body

                return grpc.unary_unary_rpc_method_handler(export)

        server = grpc.server(ThreadPoolExecutor(4), [Handler()])
        address = f"127.0.0.1:{port}"
        port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
        server.start()
        self._stop = lambda: server.stop(0).wait()
        return port
