"""The two stages of a semantic search. Each is a plain HTTP server that knows nothing of remuster."""

import json
import os
import sys
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

# A name on the Hugging Face hub, or a folder.
MODEL = os.environ.get("MODEL", "sentence-transformers/all-MiniLM-L6-v2")

Json = dict[str, Any]


def embedder() -> Callable[[Json], Json]:
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    turn = threading.Lock()

    def embed(request: Json) -> Json:
        texts = [request["query"], *request["documents"]]
        with turn, torch.inference_mode():
            tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
            words = model(**tokens).last_hidden_state * tokens["attention_mask"].unsqueeze(-1)
            query, *vectors = torch.nn.functional.normalize(words.sum(1)).tolist()
        return {"query": query, "vectors": vectors, "documents": request["documents"]}

    return embed


def rank(request: Json) -> Json:
    def cosine(vector: list[float]) -> float:
        return sum(a * b for a, b in zip(request["query"], vector, strict=True))

    scored = zip(map(cosine, request["vectors"]), request["documents"], strict=True)
    best = sorted(scored, reverse=True)
    return {"results": [{"document": text, "score": round(score, 3)} for score, text in best]}


def serve(work: Callable[[Json], Json]) -> None:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            try:
                status, reply = 200, work(json.loads(body))
            except (KeyError, TypeError, ValueError) as error:
                status, reply = 400, {"error": f"send a query and documents as JSON: {error!r}"}
            text = json.dumps(reply).encode() + b"\n"
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

    # The port opens only now, with the model loaded, which is how remuster knows that it is ready.
    ThreadingHTTPServer((os.environ["HOST"], int(os.environ["PORT"])), Handler).serve_forever()


if __name__ == "__main__":
    serve(embedder() if sys.argv[1] == "embed" else rank)
