"""Stand-ins for the hub: a cache with several commits of one model, and a server on loopback."""

import contextlib
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MODEL_ID = "org/tiny"
FIRST, SECOND = "1" * 40, "2" * 40


def publish(cache, commit, model, **generation):
    """Adds the model's folder as a commit, and moves `main` to it."""
    repository = cache / "models--org--tiny"
    snapshot = shutil.copytree(model, repository / "snapshots" / commit)
    settings = snapshot / "generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | generation))
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)
    return snapshot


GATED, PRIVATE = "org/gated", "org/private"
HUB_TOKEN = "hf_" + "granted" * 5


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path, token = self.path.partition("?")[0], self.headers.get("Authorization")
        is_api, folder = path.startswith("/api/"), self.server.folder
        if token != f"Bearer {HUB_TOKEN}":
            # The hub describes a gated model to anyone, and hides that a private one exists.
            if GATED not in path:
                return self.reply(404 if token else 401, X_Error_Code="RepoNotFound")
            if not is_api:
                return self.reply(403 if token else 401, X_Error_Code="GatedRepo")
        if is_api and "/tree/" not in path:
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            about = {"id": GATED if GATED in path else PRIVATE, "sha": FIRST, "siblings": files}
            return self.reply(200, json.dumps(about).encode())
        file = folder / path.rpartition("/")[2]
        if is_api or not file.is_file():
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=FIRST)
        data = file.read_bytes()
        return self.reply(200, data, X_Repo_Commit=FIRST, ETag=hashlib.sha256(data).hexdigest())

    do_HEAD = do_GET


@contextlib.contextmanager
def closed_hub(folder):
    """Serves the folder as a gated and as a private model. Yields the value for HF_ENDPOINT."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder = Path(folder)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
