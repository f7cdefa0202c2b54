"""A stage that takes 20 ms to reply `STAGE(body)`, and counts the replays that it gets."""

import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "Remuster-Replay" in self.headers:
            with open("replays", "a") as file:
                file.write(".")
        time.sleep(0.02)
        reply = b"%s(%s)" % (os.environb[b"REMUSTER_TASK"], body)
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer((os.environ["HOST"], int(os.environ["PORT"])), Handler).serve_forever()
