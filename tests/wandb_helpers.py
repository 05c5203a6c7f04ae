"""Read W&B runs from disk, and imitate a W&B server on the loopback interface."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def read_offline_runs(directory):
    """Return the list of records of each offline run in `directory`."""
    runs = []
    for path in sorted(Path(directory).glob("wandb/offline-run-*")):
        command = [Path(sys.executable).with_name("wandb"), "leet", "inspect", "--json", path]
        output = subprocess.run(command, capture_output=True, check=True).stdout
        runs.append([json.loads(line) for line in output.splitlines()])
    return runs


def get_run_attributes(records):
    return next(record["run"] for record in records if record["type"] == "run")


def get_logged_keys(records):
    return {key for record in records if record["type"] == "history" for key in record["history"]["item"]}


class MockWandbServer(ThreadingHTTPServer):
    """Creates runs until `is_responsive` is False. It then accepts connections and never answers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_responsive = True
        self.created_run_ids = []
        self.shutdown_event = threading.Event()


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.server.is_responsive:
            self.server.shutdown_event.wait()
            return
        data = {}
        if b"upsertBucket" in body:
            variables = json.loads(body)["variables"]
            self.server.created_run_ids.append(variables["name"])
            project = {"id": "1", "name": variables["project"], "entity": {"id": "1", "name": "team"}}
            data = {"upsertBucket": {"bucket": {"id": "1", "name": variables["name"], "project": project}}}
        response = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(response)))
        self.end_headers()
        self.wfile.write(response)

    def log_message(self, *_):
        pass
