"""Streams of OpenAI's protocol that outlive their instance, as its official client sees them."""

import os
import signal
import sys

import llama
import openai
import pytest
from rig import ROOT, until
from service_rig import Service, stage

ANSWER = "1 2 3 4 5 6 7 8 9"
USAGE = {"stream": True, "stream_options": {"include_usage": True}, "model": "m"}


def client_of(service):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{service.port}/v1", api_key="k", max_retries=0)


def counting(site, style="continues", **spec):
    command = [sys.executable, "-SI", str(ROOT / "tests/engine.py"), style]
    return Service(site, stage(command=command, protocol="openai"), **spec).run()


def stream(service, is_chat=True, question="count", **fields):
    client = client_of(service)
    if is_chat:
        return client.chat.completions.create(
            messages=[{"role": "user", "content": question}], **USAGE, **fields
        )
    return client.completions.create(prompt=question + ":", **USAGE, **fields)


def text_of(chunk):
    return "".join(
        getattr(own, "text", None) or (own.delta.content if hasattr(own, "delta") else "") or ""
        for own in chunk.choices
    )


def summarize(chunks):
    """The text, the reasons for its end, the tokens of its prompt and its own, and how many ids it has had."""
    chunks = list(chunks)
    reasons = [own.finish_reason for chunk in chunks for own in chunk.choices if own.finish_reason]
    (usage,) = [chunk.usage for chunk in chunks if chunk.usage]
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    ids = {chunk.id for chunk in chunks}
    return (
        "".join(map(text_of, chunks)),
        reasons,
        usage.prompt_tokens,
        usage.completion_tokens,
        len(ids),
    )


@pytest.mark.parametrize("style", ["continues", "trims"])
def test_a_stream_goes_on_as_one_with_what_is_left_of_its_tokens(site, style):
    service = counting(site, style, requests={"wait": "200ms"})
    cases = [
        (True, None, "dies"),
        (False, 11, "dies"),
        (True, 6, "dies"),
        (True, 9, "errs"),
        (False, None, "stops"),
    ]
    for is_chat, limit, how in cases:
        service.reach("healthy")
        expected = (
            ANSWER[:limit],
            ["length" if limit else "stop"],
            len("count:"),
            limit or len(ANSWER),
            1,
        )
        limits = {"max_tokens": limit} if limit else {}
        assert summarize(stream(service, is_chat, user=how, **limits)) == expected, (
            is_chat,
            limit,
            how,
        )


def test_a_stream_that_only_gets_keep_alives_goes_on_elsewhere(site):
    service = counting(site, recovery={"hangTimeout": "500ms"})
    assert summarize(stream(service, user="sticks"))[0] == ANSWER
    assert service.job.until(lambda: service.incidents("kind")) == [("hang",)]
    service.reach("healthy")
    assert summarize(stream(service, user="stalls"))[0] == ANSWER


@pytest.mark.parametrize(
    ("style", "fields", "obstacle"),
    [
        ("answers", {}, "the server does not continue a message"),
        ("echoes", {}, "the server does not continue a message"),
        ("continues", {"n": 2}, "it has `n`"),
        ("continues", {"user": "reasons"}, "it has more than text"),
        (
            "continues",
            {"user": "errs", "response_format": {"type": "json_object"}},
            "the engine is dead",
        ),
    ],
)
def test_a_stream_that_could_go_on_wrongly_ends_with_an_error(site, style, fields, obstacle):
    chunks = []
    with pytest.raises(openai.APIError, match=obstacle):
        chunks.extend(stream(counting(site, style), **{"user": "dies", **fields}))
    assert "".join(map(text_of, chunks)) == ANSWER[:6]


def test_the_example_chats_with_a_real_server_through_kills(site, request):
    if not (request.config.getoption("--all") and llama.install()):
        pytest.skip("llama.cpp is installed by --all, with micromamba")
    service = Service(site, name="chat")
    text = (ROOT / "examples/chat.yaml").read_text().replace("8080", str(service.port))
    os.symlink(llama.WEIGHTS, site / "model.gguf")
    site.env |= {"PATH": f"{site.env['PATH']}:{llama.SERVER.parent}", "no_proxy": "*"}
    service.job = site.start(site.write("chat.yaml", text))
    service.job.until(lambda: "healthy on" in service.job.stderr, "the service")
    options = {"question": "Tell me about cats", "max_tokens": 24, "temperature": 0}
    for faults, is_chat in enumerate((True, False), 1):
        whole = summarize(stream(service, is_chat, **options))
        chunks = stream(service, is_chat, **options)
        begun = [next(chunks) for _ in range(4)]
        os.kill(until(lambda: llama.busiest(list(service.pods().values()))), signal.SIGKILL)
        assert summarize([*begun, *chunks]) == whole
        service.reach("healthy", faults)
    typed = site.call(
        ROOT / "examples/chat.py",
        "Say hello",
        program=sys.executable,
        env={"OPENAI_BASE_URL": str(client_of(service).base_url)},
    )
    assert typed.stdout.strip(), typed.stderr
