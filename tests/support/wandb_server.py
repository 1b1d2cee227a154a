"""A stand-in for W&B's server on loopback. It knows just enough for W&B's own client to start, resume and sync runs."""

import gzip
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Stored:
    config: str = "{}"
    summary: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    exit_code: int | None = None


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if stream := re.search(r"([^/]+)/file_stream", self.path):
            if not self.server.takes_uploads:  # the client then tries again for hours
                return self.send_error(503)
            answer = self._stream(self.server.runs[stream[1]], request)
        else:
            answer = {"data": self._query(request["query"], request.get("variables") or {})}
        text = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def _stream(self, run, request):
        files = request.get("files", {})
        if rows := files.get("wandb-history.jsonl"):  # a client that has not resumed starts again at 0
            run.history[rows.get("offset", len(run.history)) :] = map(json.loads, rows["content"])
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        run.exit_code = request.get("exitcode", run.exit_code)
        return {}

    def _query(self, query, variables):
        runs, name = self.server.runs, variables.get("name")
        project = {"id": "p", "name": "guardtrain", "entity": {"id": "e", "name": "me"}}
        if "upsertBucket" in query:
            name = name or variables["id"]
            runs[name].config = variables.get("config") or runs[name].config
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if "createRunFiles" in query:  # files are not kept
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": []}}
        if "RunResumeStatus" in query:
            return {"model": project | {"bucket": self._status(name) if name in runs else None}}
        return {"viewer": {"id": "u", "entity": "me", "username": "me", "teams": {"edges": []}}}

    def _status(self, name):
        run = self.server.runs[name]
        return {
            "id": name,
            "name": name,
            "config": run.config,
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.history),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": '{"t": 1}',
        }

    def log_message(self, *arguments):
        pass


@contextmanager
def wandb_server(takes_uploads=True):
    """Yields its runs by their IDs, and the environment that points W&B's client at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.runs, server.takes_uploads = defaultdict(Stored), takes_uploads
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            yield server.runs, {"WANDB_BASE_URL": address, "WANDB_API_KEY": "0" * 40}
        finally:
            server.shutdown()
