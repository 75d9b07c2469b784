"""A reward service in OpenRLHF's HTTP protocol:  python http_server.py 127.0.0.1:5000"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from reward import variety


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        rows = zip(request["query"], request["prompts"], request["labels"], strict=True)
        rewards = [
            variety(prompt, query.removeprefix(prompt), label)["reward"]
            for query, prompt, label in rows
        ]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"rewards": rewards}).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 64


host, port = sys.argv[1].split(":")
Server((host, int(port)), Handler).serve_forever()
