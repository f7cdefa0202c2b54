"""A stage that takes 20 ms to reply `STAGE(body)`, and counts the replays that it gets.

It answers 503 for its first `LOAD_S` seconds, and 500 once there is a file `dead-PID`.
"""

import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOADED_AT = time.monotonic() + int(os.getenv("LOAD_S", "0"))


def status() -> int:
    if os.path.exists(f"dead-{os.getpid()}"):
        return 500
    return 503 if time.monotonic() < LOADED_AT else 200


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.reply(status(), b"")

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if status() != 200:
            return self.reply(status(), b"")
        if "Remuster-Replay" in self.headers:
            with open("replays", "a") as file:
                file.write(".")
        time.sleep(0.02)
        return self.reply(200, b"%s(%s)" % (os.environb[b"REMUSTER_TASK"], body))

    def reply(self, code: int, reply: bytes) -> None:
        self.send_response_only(code)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer((os.environ["HOST"], int(os.environ["PORT"])), Handler).serve_forever()
