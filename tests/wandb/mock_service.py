"""A stand-in for W&B's service on loopback, with just enough for the wandb package to log in and stream."""

import base64
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

KEY = "0123456789" * 4


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if self.headers.get("Authorization") != "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode():
            return self.reply(401, {"errors": [{"message": "user is not logged in"}]})
        if self.path.endswith("/file_stream"):
            return self.reply(200 if self.server.stream(json.loads(body)) else 503, {})
        if self.path == "/graphql":
            return self.reply(200, {"data": self.server.answer(json.loads(body))})
        self.reply(404, {})

    def reply(self, status: int, content: Any) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


class MockService(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.takes_uploads = True
        self.run_ids: set[str] = set()
        self.rows: list[dict[str, Any]] = []
        self.exit_codes: list[int] = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def stream(self, request: dict[str, Any]) -> bool:
        if self.takes_uploads:
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.rows += [json.loads(line) for line in lines]
            if "exitcode" in request:
                self.exit_codes.append(request["exitcode"])
        return self.takes_uploads

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        query, variables = request["query"], request.get("variables") or {}
        project = {"id": "p", "name": "trial", "entity": {"id": "e", "name": "me"}}
        if "upsertBucket" in query:
            if variables.get("name"):
                self.run_ids.add(variables["name"])
            bucket = {"id": "b", "name": variables.get("name"), "project": project}
            return {"upsertBucket": {"bucket": bucket}}
        if "RunResumeStatus" in query:
            bucket = {
                "id": "b",
                "name": variables["name"],
                "historyLineCount": len(self.rows),
                "historyTail": json.dumps([json.dumps(row) for row in self.rows[-1:]]),
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "logLineCount": 0,
                "summaryMetrics": "{}",
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": {**project, "bucket": bucket if variables["name"] in self.run_ids else None}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}}
        if "viewer" in query:
            return {"viewer": {"id": "u", "entity": "me", "username": "me", "teams": {"edges": []}}}
        return {}
