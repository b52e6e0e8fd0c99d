"""Small vocabularies, learned without regard for word boundaries so that every wrong cut changes the tokens."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import gguf
from gguf.vocab import bytes_to_unicode

import strings

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
ADDED = {"<|im_start|>": CONTROL, "<|im_end|>": CONTROL, "<think>": USER_DEFINED}
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class Vocabulary:
    kinds: dict[str, int]
    merges: list[tuple[str, str]]
    is_byte_level: bool

    def write(self, writer: gguf.GGUFWriter, pre: str = "gpt-2") -> None:
        tokens = list(self.kinds)
        writer.add_tokenizer_model("gpt2" if self.is_byte_level else "llama")
        writer.add_token_list(tokens)
        writer.add_token_types(list(self.kinds.values()))
        writer.add_eos_token_id(tokens.index("<|im_end|>"))
        writer.add_chat_template(CHATML)
        if self.is_byte_level:
            writer.add_tokenizer_pre(pre)
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        else:
            writer.add_token_scores([-float(index) for index in range(len(tokens))])

    def tokenizer_json(self) -> dict[str, Any]:
        """As the hub stores it."""
        ids = {token: index for index, token in enumerate(self.kinds)}
        added = [token for token, kind in self.kinds.items() if kind in (UNKNOWN, CONTROL, USER_DEFINED)]
        model = {"type": "BPE", "vocab": ids, "merges": self.merges, "byte_fallback": not self.is_byte_level}
        return {
            "model": model | ({} if self.is_byte_level else {"unk_token": "<unk>"}),
            "added_tokens": [{"id": ids[t], "content": t, "special": self.kinds[t] != USER_DEFINED} for t in added],
            "pre_tokenizer": {"type": "ByteLevel"} if self.is_byte_level else {"type": "Metaspace"},
        }


def learn(texts: list[str], kinds: dict[str, int], size: int) -> list[tuple[str, str]]:
    """Adds the commonest pairs to `kinds` until it has `size` tokens."""
    words, merges = [list(text) for text in texts], list[tuple[str, str]]()
    while len(kinds) < size:
        counts = Counter(pair for word in words for pair in pairwise(word))
        left, right = next(
            (a, b) for (a, b), _ in counts.most_common() if a in kinds and b in kinds and a + b not in kinds
        )
        merges.append((left, right))
        kinds[left + right] = NORMAL
        for word in words:
            at = 0
            while at + 1 < len(word):
                if (word[at], word[at + 1]) == (left, right):
                    word[at : at + 2] = [left + right]
                at += 1
    return merges


def training_texts() -> list[str]:
    """Without control tokens' names: in real vocabularies no merge leads to one."""
    return [text.replace("<s>", "").replace("<|endoftext|>", "") for text in strings.generate(1200, 1)]


def byte_level(size: int) -> Vocabulary:
    spelling = bytes_to_unicode()
    texts = ["".join(spelling[byte] for byte in text.encode()) for text in training_texts()]
    kinds = dict.fromkeys(spelling.values(), NORMAL) | ADDED
    return Vocabulary(kinds, learn(texts, kinds, size), True)


@cache
def sentencepiece(size: int) -> Vocabulary:
    texts = [text.replace(" ", "▁") for text in training_texts()]
    kinds = (
        {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | {f"<0x{byte:02X}>": BYTE for byte in range(256)} | ADDED
    )
    kinds |= {character: NORMAL for character, _ in Counter("".join(texts)).most_common((size - len(kinds)) // 4)}
    return Vocabulary(kinds, learn(texts, kinds, size), False)


def write_gemma4(writer: gguf.GGUFWriter, size: int) -> None:
    """Spelled as SentencePiece spells, but with a list of merges, and a token that no merge arrives at."""
    pieces = sentencepiece(size)
    kinds = pieces.kinds | {"\n\n\n": NORMAL}
    merges = [" ".join(pair) for pair in pieces.merges if "\n" not in "".join(pair)]
    writer.add_tokenizer_model("gemma4")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_token_merges(merges)
