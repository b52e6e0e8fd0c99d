"""llama.cpp's logits for a draft head, through its library.

The last token plays the one just sampled, which the main model has not seen. Qwen 3.5's head gives a row for every
position, and Gemma 4's assistant one for the last. Each further step takes the likeliest token of the row before.

LLAMA_LIB is the folder of llama.cpp v0.9.0's libraries. The structures below are that release's.
"""

import ctypes as c
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
FOLDER = Path(os.environ.get("LLAMA_LIB", "."))
Pointer = c.c_void_p
Int, FloatPointer = c.c_int32, c.POINTER(c.c_float)
CONTEXT_MTP, DECODE, LOG_ERROR = 1, 1, 4
SET_STATES = "_Z26llama_set_embeddings_nextnP13llama_contextbb"
GET_STATE = "_Z30llama_get_embeddings_nextn_ithP13llama_contexti"


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class ModelParams(c.Structure):
    _fields_ = fields(
        (Pointer, "devices buffer_overrides"),
        (Int, "n_gpu_layers split_mode load_mode lazy_mode main_gpu"),
        (Pointer, "tensor_split progress progress_data kv_overrides"),
        (c.c_bool, "vocab_only check_tensors use_extra_bufts no_host no_alloc load_mtp"),
    )


class ContextParams(c.Structure):
    _fields_ = fields(
        (Int, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max n_outputs_max_per_seq"),
        (Int, "n_threads n_threads_batch ctx_type rope_scaling pooling attention flash_attn"),
        (c.c_float, "rope_base rope_scale yarn_ext yarn_attn yarn_fast yarn_slow"),
        (Int, "yarn_context"),
        (c.c_float, "defrag"),
        (Pointer, "cb_eval cb_eval_data"),
        (Int, "type_k type_v"),
        (c.c_size_t, "moe_cache_size"),
        (Pointer, "abort abort_data"),
        (c.c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
        (Pointer, "samplers n_samplers ctx_other"),
    )


class Rows(c.Structure):
    _fields_ = fields((Pointer, "data"), (c.c_size_t, "count width"))


def log(level: int, text: bytes, _: int) -> None:
    if level == LOG_ERROR:
        sys.stderr.write(text.decode(errors="replace"))


LOGGER = c.CFUNCTYPE(None, Int, c.c_char_p, Pointer)(log)


@cache
def library() -> c.CDLL:
    loaded = c.CDLL(str(next(FOLDER.glob("libllama.*so"))))
    loaded.llama_log_set(LOGGER, None)
    loaded.ggml_backend_load_all_from_path(bytes(FOLDER))
    loaded.llama_backend_init()
    return loaded


def call(name: str, result: Any, *arguments: Any) -> Any:
    """Addresses must be wrapped in `Pointer`; plain integers go as 32 bits."""
    function = library()[name]
    function.restype = result
    return function(*arguments)


def create(name: str, *arguments: Any) -> Pointer:
    if not (address := call(name, Pointer, *arguments)):
        sys.exit(f"{name} failed")
    return Pointer(address)


def load(path: Path) -> Pointer:
    params = call("llama_model_default_params", ModelParams)
    params.load_mtp, params.use_extra_bufts = True, False
    return create("llama_model_load_from_file", bytes(path), params)


class Context:
    def __init__(self, model: Pointer, size: int, main: "Context | None" = None) -> None:
        params = call("llama_context_default_params", ContextParams)
        params.n_ctx = params.n_batch = params.n_ubatch = max(size, 256)
        params.n_threads = params.n_threads_batch = 1
        params.flash_attn = 0
        if main:
            params.ctx_type, params.ctx_other = CONTEXT_MTP, main.context
        self.context: Pointer = create("llama_init_from_model", model, params)
        self.width: int = call("llama_model_n_embd_out", Int, model)
        self.vocab: int = call("llama_vocab_n_tokens", Int, create("llama_model_get_vocab", model))
        call(SET_STATES, None, self.context, True, True)

    def run(self, tokens: list[int], start: int, states: Floats | None = None) -> tuple[Floats, Floats]:
        """The logits and the outgoing hidden state of every token."""
        batch = create("llama_batch_ext_init", self.context)
        for index, token in enumerate(tokens):
            if call("llama_batch_ext_add_token", Int, batch, 0, token) != index:
                sys.exit(f"token {token} was refused")
            call("llama_batch_ext_set_pos", c.c_bool, batch, index, (Int * 4)(*[start + index] * 4))
            call("llama_batch_ext_set_output_logits", c.c_bool, batch, index, True)
            if states is not None:
                row = Rows(states[index].ctypes.data, 1, self.width)
                if not call("llama_batch_ext_set_embd_state", c.c_bool, batch, index, row):
                    sys.exit("the hidden state was refused")
        if status := call("llama_process", Int, self.context, DECODE, batch):
            sys.exit(f"llama_process returned {status}")
        call("llama_batch_ext_free", None, batch)

        def read(name: str, width: int) -> Floats:
            return np.array([call(name, FloatPointer, self.context, i)[:width] for i in range(len(tokens))], np.float32)

        return read("llama_get_logits_ith", self.vocab), read(GET_STATE, self.width)


def logits(path: Path, assistant: Path | None, tokens: list[int], steps: int) -> Floats:
    model, seen = load(path), len(tokens) - 1
    main = Context(model, seen + steps + 1)
    head = Context(load(assistant) if assistant else model, seen + steps + 1, main)
    main_states = main.run(tokens[:-1], 0)[1]
    if assistant:
        rows, states = head.run(tokens[-1:], seen, main_states[-1:])
    else:
        rows, states = head.run(tokens, 0, np.concatenate([np.zeros_like(main_states[:1]), main_states]))
    for step in range(1, steps):
        more, states = head.run([int(rows[-1].argmax())], seen if assistant else seen + step, states[-1:])
        rows = np.concatenate([rows, more])
    return rows
