"""Do streams of a real llama.cpp server outlive kills of their instance, with the same text?"""

import itertools
import os
import random
import signal
import sys
import time
import warnings
from typing import Any

import harness
import llama
from base import until
from openai import OpenAI
from service import serving

KILLS = 50
TOKENS = 32
TOPICS = ["cats", "the sea", "sorting a list in Python", "tea", "the moon"]
# With no cache, an unbroken stream depends on nothing but its request.
SERVER = [str(llama.SERVER), "-m", str(llama.WEIGHTS), "-c", "2048", "-t", "1", "--no-cache-prompt"]


def open_stream(
    client: OpenAI, topic: str, is_chat: bool, begun: str = "", tokens: int = TOKENS
) -> Any:
    fields: Any = {"model": "m", "max_tokens": tokens, "temperature": 0, "stream": True}
    fields["stream_options"] = {"include_usage": True}
    if not is_chat:
        return client.completions.create(
            prompt=f"Here is what I know about {topic}.{begun}", **fields
        )
    messages: Any = [{"role": "user", "content": f"Tell me about {topic}."}]
    messages += [{"role": "assistant", "content": begun}] if begun else []
    return client.chat.completions.create(messages=messages, **fields)


def text_of(chunk: Any) -> str:
    return "".join(
        (own.delta.content if hasattr(own, "delta") else own.text) or "" for own in chunk.choices
    )


def summarize(chunks: list[Any]) -> tuple[str, int, int, int]:
    """The text, the tokens of its prompt and its own, and how many ids it has had."""
    usage, ids = chunks[-1].usage, {chunk.id for chunk in chunks}
    return "".join(map(text_of, chunks)), usage.prompt_tokens, usage.completion_tokens, len(ids)


def is_the_servers(
    client: OpenAI, case: tuple[str, bool], chunks: list[Any], killed_at: int
) -> bool:
    """Whether the server, with no fault, also goes on in this way from some point at which it may have been killed."""
    text = summarize(chunks)[0]
    for cut in range(killed_at, min(len(chunks), killed_at + 8)):
        begun = "".join(map(text_of, chunks[:cut]))
        if (begun + "".join(map(text_of, open_stream(client, *case, begun)))).startswith(text):
            return True
    return False


def main() -> None:
    warnings.simplefilter("ignore", DeprecationWarning)
    if not llama.install():
        sys.exit("llama.cpp is installed with micromamba")
    dice, gaps, counts = random.Random(1), [], {"the same": 0, "the server's": 0, "wrong": 0}
    command = [*SERVER, "--host", "$(HOST)", "--port", "$(PORT)"]
    with serving({"model": command}, {"protocol": "openai"}) as service:
        client = OpenAI(base_url=f"http://127.0.0.1:{service.port}/v1", api_key="k", max_retries=0)
        cases = [(topic, is_chat) for topic in TOPICS for is_chat in (True, False)]
        unbroken = {case: summarize(list(open_stream(client, *case))) for case in cases}
        for kill in range(KILLS):
            case, pids, count = (
                cases[kill % len(cases)],
                service.instances(),
                dice.randint(2, TOKENS // 2),
            )
            stream = open_stream(client, *case)
            chunks = [next(stream) for _ in range(count)]
            os.kill(until(lambda pids=pids: llama.busiest(pids), every=0.001), signal.SIGKILL)  # type: ignore[misc]
            times = [time.monotonic()]
            for chunk in stream:
                chunks.append(chunk)
                times.append(time.monotonic())
            gaps.append(max(later - one for one, later in itertools.pairwise(times)))
            service.healthy(kill + 1)
            if summarize(chunks) == unbroken[case]:
                counts["the same"] += 1
                continue
            counts["the server's" if is_the_servers(client, case, chunks, count) else "wrong"] += 1
            print(f"{unbroken[case]}\n{summarize(chunks)}\n")
    print(
        f"{KILLS} kills in mid-stream, and no error: {counts}; the stream pauses for {harness.spread(gaps)}"
    )
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
