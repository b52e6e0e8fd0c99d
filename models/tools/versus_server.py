"""Times any server that has OpenAI's chat API: total tokens/s and the wait for the first, under load and for a prefix.

Start the server with 8 sequences of at least 4,096 tokens.
"""

import argparse
import json
import random
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

ANSWER_TOKENS, PREFIX_WORDS, ROUNDS = 128, 2000, 3
WORDS = "river stone market garden winter engine letter island doctor window forest music bridge horse paper".split()


@dataclass
class Timing:
    first_token: float
    prompt_tokens: int
    tokens: int


def ask(url: str, model: str, text: str, tokens: int) -> Timing:
    body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": tokens, "temperature": 0}
    content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", content, {"Content-Type": "application/json"})
    start, first, usage = time.perf_counter(), 0.0, dict[str, int]()
    with urllib.request.urlopen(request) as response:
        for chunk in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
            if not first and any(choice["delta"].get("content") for choice in chunk["choices"]):
                first = time.perf_counter() - start
            usage = chunk.get("usage") or usage
    return Timing(first, usage["prompt_tokens"], usage["completion_tokens"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    arguments, rng = parser.parse_args(), random.Random(0)

    def story(words: int) -> str:
        return " ".join(rng.choices(WORDS, k=words)) + "\nWrite a very long story with these words."

    def timed(text: str, tokens: int = ANSWER_TOKENS) -> Timing:
        return ask(arguments.url, arguments.model, text, tokens)

    timed(story(5))
    for clients in 1, 8:
        rates, waits = [], list[float]()
        for _ in range(ROUNDS):
            start = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                timings = list(pool.map(timed, [story(5) for _ in range(clients)]))
            rates.append(sum(own.tokens for own in timings) / (time.perf_counter() - start))
            waits += [own.first_token for own in timings]
        rate, wait = statistics.median(rates), statistics.median(waits)
        print(f"{clients} clients: {rate:.1f} tokens/s, the first after {wait:.3f} s")
    prefix = story(PREFIX_WORDS)
    cold, warm = (timed(f"{prefix} Call the hero {name}.", 4) for name in ("Ann", "Bob"))
    print(f"{cold.prompt_tokens} tokens: the first after {cold.first_token:.3f} s, and then {warm.first_token:.3f} s")


if __name__ == "__main__":
    main()
