"""An instance of a service. It replies `STAGE(body)`, unless a header `STAGE-Do` says otherwise."""

import http.server
import json
import os
import pathlib
import signal
import time

STAGE, POD = os.environ["REMUSTER_TASK"], os.environ["REMUSTER_POD"]
VERSION = os.getenv("VERSION")


def exists(name):
    return os.path.exists(name)


def is_in(state):
    """A file puts all instances in a state, or the one with a pid, or those of a version."""
    return any(exists(state + whose) for whose in ("", f"-{os.getpid()}", f"-{VERSION}"))


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def note(name, line):
    with open(name, "a") as file:
        file.write(f"{line}\n")


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, body, status=200, kind=f"text/{STAGE}"):
        self.begin({"Content-Length": len(body), "Content-Type": kind}, status)
        if self.command != "HEAD":
            self.wfile.write(body)

    def begin(self, headers, status=200):
        self.send_response(status)
        for name, value in {"Pod": POD, "Version": VERSION, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.path == "/ready":
            return self.reply(b"", 503 if is_in("unready") else 200)
        if self.path == "/health" or is_in("warming"):
            return self.reply(b"", 503 if is_in("warming") else 404)
        if self.path == "/cheap":
            return self.reply(b"")
        if is_in("dead") or is_in("busy"):
            return self.reply(b"", 500 if is_in("dead") else 503)
        action, is_first = self.headers[f"{STAGE}-Do"], "Remuster-Replay" not in self.headers
        if action:
            note("seen", f"{POD} {os.getpid()}")
        if is_in("humming"):
            self.begin({"Transfer-Encoding": "chunked", "Content-Type": "text/event-stream"})
            wait_until(lambda: self.wfile.write(b"3\r\n:\n\n\r\n") and exists("go"))
        elif is_in("stuck") or action == "hold" or (action == "once" and is_first):
            wait_until(lambda: exists("go"))
        elif action == "crash":
            os._exit(3)
        elif action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif action == "drop":
            self.close_connection = True
            return None
        elif action == "slow":
            time.sleep(float(body))
        elif action == "torn":
            self.begin({"Transfer-Encoding": "chunked", "Content-Type": "text/event-stream"})
            self.wfile.write(b"11\r\ndata: 1\n\ndata: 12\r\n")
            wait_until(lambda: exists("go"))
        elif action == "leave" and is_first:
            # It hangs up within an unframed reply, and is slow to exit.
            self.begin({"Connection": "close"})
            self.wfile.write(b"half of it")
            self.server.shutdown()
            return None
        elif action == "fail":
            return self.reply(b"", 500)
        elif action == "refuse":
            return self.reply(b"no", 422)
        elif action == "swell":
            return self.reply(bytes(int(body)))
        elif action == "describe":
            told = {"line": f"{self.command} {self.path}", **dict(self.headers)}
            return self.reply(json.dumps(told).encode())
        elif action in ("events", "unframed"):
            return self.stream(action == "events")
        elif action == "half" and is_first:
            self.begin({"Content-Length": 100})
            self.wfile.write(b"half of it")
            wait_until(lambda: exists("go"))
        return self.reply(STAGE.encode() + b"(" + body + b")")

    do_GET = do_HEAD = do_PATCH = do_POST

    def stream(self, is_chunked):
        framing = {"Transfer-Encoding": "chunked", "Content-Type": "text/event-stream"}
        self.begin(framing if is_chunked else {"Connection": "close"})
        for part in (b"data: one\n\n", b"data: two\n\n", b""):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part) if is_chunked else part)
            wait_until(lambda: exists("go"))


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        pass


names = ("RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES")
note(f"{POD}.runs", " ".join([str(os.getpid()), *(os.getenv(name) or "-" for name in names)]))
wait_until(lambda: not is_in("loading"))
if is_in("broken"):
    raise RuntimeError(next(pathlib.Path().glob("broken*")).read_text())
if os.getenv("RANK", "0") != "0":
    signal.pause()
server = Server((os.environ["HOST"], int(os.environ["PORT"])), Handler)
server.serve_forever(0.01)
time.sleep(0.5)
