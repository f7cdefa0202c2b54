"""A server of OpenAI's protocol whose model counts. `The` and each other character is a token, and an event has two.

The argument says what it does with a last message of the assistant's. The request's `user` says how it fails
after its sixth token, unless the request is a replay.
"""

import http.server
import json
import os
import sys
import time
import uuid

ANSWER = "1 2 3 4 5 6 7 8 9"
STYLE = sys.argv[1]


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    is_stuck = False

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def send(self, text):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(text), text.encode()))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt, begun, echo = self.read_prompt(request)
        prompt = prompt.replace("The", "T")
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        identity = {"id": uuid.uuid4().hex, "created": time.time_ns(), "model": "m"}
        identity["object"] = "text_completion" if "prompt" in request else "chat.completion.chunk"

        def event(text, finish_reason=None, **delta):
            own = {"text": text} if "prompt" in request else {"delta": {"content": text, **delta}}
            choices = [{"index": 0, "finish_reason": finish_reason, **own}]
            self.send(f"data: {json.dumps({**identity, 'choices': choices})}\n\n")

        rest = ANSWER[len(begun) :] if ANSWER.startswith(begun) else "?"
        text = rest[: request.get("max_tokens")]
        self.hum()
        event(echo, role="assistant")
        for at in range(0, len(text), 2):
            event(text[at : at + 2])
            if (
                at == 4
                and "Remuster-Replay" not in self.headers
                and self.fail(request.get("user"), event)
            ):
                return self.send("")
        event("", "stop" if text == rest else "length")
        if request.get("stream_options", {}).get("include_usage"):
            usage = {
                "prompt_tokens": len(prompt),
                "completion_tokens": len(text),
                "total_tokens": len(prompt + text),
            }
            self.send(f"data: {json.dumps({**identity, 'choices': [], 'usage': usage})}\n\n")
        self.send("data: [DONE]\n\n")
        return self.send("")

    def read_prompt(self, request):
        """The prompt, the part of the answer that is in it, and what the reply repeats of that."""
        if "prompt" in request:
            return request["prompt"], request["prompt"].partition(":")[2], ""
        question, *rest = (message["content"] for message in request["messages"])
        begun = "".join(rest).rstrip() if STYLE == "trims" else "".join(rest)
        if rest and (STYLE == "answers" or not request.get("continue_final_message")):
            return f"{question}:{begun}|:", "", ""
        return f"{question}:{begun}", begun, begun if STYLE == "echoes" else ""

    def hum(self):
        while self.is_stuck:
            self.send(": alive\n\n")
            time.sleep(0.05)

    def fail(self, how, event):
        if how == "reasons":
            event(None, reasoning_content="hm")
        if how in ("dies", "reasons"):
            os.kill(os.getpid(), 9)
        elif how == "errs":
            self.send(
                'data: {"error": {"message": "the engine is dead", "code": 500}}\n\ndata: [DONE]\n\n'
            )
        elif how in ("sticks", "stalls"):
            (Handler if how == "sticks" else self).is_stuck = True
            self.hum()
        return how is not None


http.server.ThreadingHTTPServer(
    (os.environ["HOST"], int(os.environ["PORT"])), Handler
).serve_forever()
