"""A model whose every answer is known: each token has one successor, and the template ends with a cue.

The cue is the last word of the last message, or `result` after a tool's.
"""

from itertools import pairwise

import numpy as np
from gguf.vocab import bytes_to_unicode

import gguf

END = "<|im_end|>"
HTML = ["<img src=x ", 'onerror="document.title=1">', "<b>bold</b>", "<script>document.title=2</script>"]
GREETING = ["Hello", " from", " the", " parrot", "."]
SCRIPTS = {
    "think": ["<think>", "Two and", " two.", "</think>", "\n\nFour", "!!"],
    "weather": ["<tool_call>", '{"name": "weather", ', '"arguments": {"city": ', '"Oslo"}}', "</tool_call>"],
    "result": ["It is", " snowing"],
    "html": HTML,
    # Byte by byte, so that no token is a whole character.
    "snowman": [bytes_to_unicode()[byte] for byte in "☃".encode()],
}
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% set last = messages[-1] %}{% set cue = 'result' if last.role == 'tool' else last.content.split(' ')[-1] %}"
    "<|im_start|>assistant\n{% if enable_thinking is not false or cue != 'think' %}@{{ cue }}{% endif %}"
)
# It has no cue, and shows everything but reasoning.
PLAIN = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}{{ message.tool_calls | tojson if message.tool_calls }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
WIDTH, HEAD = 320, 32


def write(path, greeting=GREETING, scripts=SCRIPTS, template=TEMPLATE, control=()):
    """It says `greeting` unless the prompt ends with a cue or inside a script."""
    kinds = dict.fromkeys([*bytes_to_unicode().values(), "qq"], gguf.TokenType.NORMAL)
    kinds |= dict.fromkeys(["<|im_start|>", END, *control], gguf.TokenType.CONTROL)
    chains = [[*greeting, END], *([f"@{cue}", *script, END] for cue, script in scripts.items())]
    kinds |= {token: gguf.TokenType.USER_DEFINED for chain in chains for token in chain if token not in kinds}
    tokens, following = list(kinds), dict(pair for chain in chains for pair in pairwise(chain))

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(2)
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HEAD)
    writer.add_head_count(WIDTH // HEAD)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(list(kinds.values()))
    writer.add_token_merges(["q q"])
    writer.add_eos_token_id(tokens.index(END))
    if template:
        writer.add_chat_template(template)

    output = np.zeros((len(tokens), WIDTH), np.float16)
    for index, token in enumerate(tokens):
        output[tokens.index(following.get(token, greeting[0])), index] = 2
    writer.add_tensor("token_embd.weight", np.eye(len(tokens), WIDTH, dtype=np.float16))
    writer.add_tensor("output.weight", output)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    shapes = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    shapes |= {"ffn_gate": (HEAD, WIDTH), "ffn_up": (HEAD, WIDTH), "ffn_down": (WIDTH, HEAD)}
    for layer in range(2):
        for name, shape in shapes.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.zeros(shape, np.float16))
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
