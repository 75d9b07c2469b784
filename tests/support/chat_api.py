"""A server for OpenAI's chat completions API, whose answers come from a function."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def chat_api(answer, key=None):
    """`answer` gets the request, and gives text, a message or a status. This gives the base URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            allowed = self.headers["Authorization"] == (key and f"Bearer {key}")
            given = answer(request) if allowed and self.path == "/v1/chat/completions" else 401
            message = {"content": given} if isinstance(given, str) else given
            self.send_response(given if isinstance(given, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
