"""`steerlet push`, against a stand-in for the Hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from jobs import Job

import steerlet

# The Hub's client reads its address as it is imported, so the three attempts share one new interpreter.
ATTEMPTS = """import os, sys
from steerlet.cli.main import run
for token, repository in (("bad", "me/news"), ("good", "me/public"), ("good", "me/news")):
    os.environ["HF_TOKEN"] = token
    print("Exit code", run(["push", sys.argv[1], repository]))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        is_private = "/me/public" not in self.path
        self.wfile.write(json.dumps({"id": "me/news" if is_private else "me/public", "private": is_private}).encode())

    def do_POST(self):
        body, home = self.rfile.read(int(self.headers["Content-Length"])), f"http://127.0.0.1:{self.server.server_port}"
        answer = {}
        if self.path.endswith("/repos/create"):
            self.server.created = json.loads(body)
            answer = {"url": f"{home}/me/{self.server.created['name']}"}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {"files": [{"path": x["path"], "uploadMode": "regular", "shouldIgnore": False} for x in files]}
        elif "/commit/" in self.path:
            self.server.commits.append((self.headers["Authorization"], self.path))
            files = [row["value"] for row in map(json.loads, body.splitlines()) if row["key"] == "file"]
            self.server.files = {one["path"]: base64.b64decode(one["content"]) for one in files}
            answer = {"commitOid": "0" * 40, "commitUrl": f"{home}/me/news/commit/{'0' * 40}"}
        self.send_response(200 if self.headers["Authorization"] == "Bearer good" else 401)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def test_it_sends_the_export_alone_to_a_private_repository_with_no_paths(cli, models, trained, tmp_path):
    assert "is no export" in cli("push", ".", "me/news", code=2).err
    (tmp_path / "main.py").write_text(ATTEMPTS)
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        env.update(HF_HOME=str(tmp_path / "home"), HF_HUB_DISABLE_TELEMETRY="1", NO_PROXY="127.0.0.1")
        hub.commits = []
        with Job([str(trained)], tmp_path / "log", ["-u"], env, "main.py") as job:
            said = job.expect(0)
        hub.shutdown()
    logged_out, public, private = said.split("Exit code 2")
    assert "hf auth login" in logged_out
    assert "add --public" in public
    assert "The guide is at me/news.\nExit code 0" in private
    assert hub.commits == [("Bearer good", "/api/models/me/news/commit/main")]
    export = trained / "export"
    assert hub.files.keys() == {x.relative_to(export).as_posix() for x in export.rglob("*") if x.is_file()}
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    assert not [name for name, content in hub.files.items() if str(trained.parent).encode() in content]
    for name, content in hub.files.items():
        (tmp_path / "fetched" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fetched" / name).write_bytes(content)
    options = {"lm": models["gpt2"], "candidates": 4}
    assert steerlet.generate("A", energy="fetched", **options) == steerlet.generate("A", energy=trained, **options)
