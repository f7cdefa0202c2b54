"""Streams an answer from the service in chat.yaml. Kill an instance meanwhile, and it goes on."""

import os
import sys

from openai import OpenAI

client = OpenAI(base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8080/v1"), api_key="none")
stream = client.chat.completions.create(
    model="model", messages=[{"role": "user", "content": sys.argv[1]}], max_tokens=200, stream=True
)
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
