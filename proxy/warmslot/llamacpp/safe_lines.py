"""The lines of llama-server's log that are known to quote no request, as builds 9222 and 11669 word them."""

import re

# `#` stands for a number. A line is passed on only as far as it matches, so no wording here may have a free part.
_MESSAGES = """
model loaded
all slots are idle
cleaning up before exit...
selected slot by id (#)
selected slot by LRU
selected slot by LCP similarity
processing task, is_child = #
new prompt, n_ctx_slot = #, n_keep = #, task.n_tokens = #
cached n_tokens = #
prompt processing, n_tokens = #, progress = #, t = # s / # tokens per second
prompt eval time = # ms / # tokens (# ms per token, # tokens per second)
eval time = # ms / # tokens (# ms per token, # tokens per second)
total time = # ms / # tokens
graphs reused = #
n_gen = #, tg = # t/s
n_decoded = #, tg = # t/s
draft acceptance = # (# accepted / # generated)
draft acceptance rate = # (# accepted / # generated)
stop processing: n_tokens = #, truncated = #
cancel task, id_task = #
clearing prompt with # tokens
purging slot # with # tokens
slot context shift, n_keep = #, n_left = #, n_discard = #
need to evaluate at least 1 token for each active slot (n_past = #, task.n_tokens() = #)
n_past was set to #
cache reuse is not supported - ignoring n_cache_reuse = #
forcing full prompt re-processing due to lack of cache data
created context checkpoint # of # (pos_min = #, pos_max = #, n_tokens = #, size = # MiB)
restored context checkpoint (pos_min = #, pos_max = #, n_tokens = #
erased invalidated context checkpoint (pos_min = #, pos_max = #, n_tokens = #
erasing old context checkpoint (pos_min = #, pos_max = #, n_tokens = #, size = # MiB)
no tokens to decode
empty prompt - releasing slot
processing image...
image processed in # ms
failed to process image, res = #
failed to process speculative batch
failed to get embeddings
failed to launch slot with task, id_task = #
failed to find free space in the KV cache, retrying with smaller batch size
failed to find a memory slot for batch of size #
failed to decode, ret = #
failed to allocate compute buffers
failed to parse grammar
error initializing grammar sampler
error loading sequence state file
error saving sequence state file
got exception
Compute error.
error: command buffer # failed with status #
error: Insufficient Memory
backend is in error state from a previous command buffer failure
device lost
Invalid input batch.
Context size has been exceeded.
Failed to initialize samplers
Failed to parse input
Unable to restore slot
request (# tokens) exceeds the available context size (# tokens)
input (# tokens) is too large to process
input (# tokens) is larger than the max context size (# tokens)
"""
_SOURCE = r"(?:(?:slot|srv) +[\w()]{1,12}: |(?:llama|common|ggml)_\w+: |decode: |operator\(\): )*"
_TASK = r"(?:id +\d+ \| task -?\d+ \| )?(?:task id = -?\d+, error: )?"


def _pattern(message: str) -> str:
    return r" *-?[\d.]+".join(map(re.escape, message.split("#")))


_KNOWN = re.compile(rf"(?:[IWE] )?{_SOURCE}{_TASK} *(?:{'|'.join(map(_pattern, _MESSAGES.strip().splitlines()))})")
_LAST_WORDS = re.compile(
    r"^[\w./+-]+\.(?:c|cc|cpp|cu|cuh|h|hpp|m):\d+: .*"  # A failed assertion.
    r"|^(?:E )?(?:CUDA|ROCm|MUSA|SYCL) error: .*"
    r"|^terminate called .*|^libc\+\+abi: terminating due to uncaught exception of type [\w:]+"
    r"|^ *what\(\): +(?:(?:std|vk|vector|basic_string)::[\w:]+(?: Error\w+)?|Unexpected empty grammar stack)"
    r"|\b(?:cudaMalloc failed: )?out of memory|\bfailed to allocate|\bErrorDeviceLost|\bErrorOutOf\w+Memory"
    r"|^Segmentation fault|^Illegal instruction|^Bus error|^Killed$"
)


def safe_part(line: str) -> str | None:
    """The start of a line, as far as it is a known message."""
    if known := _KNOWN.match(line):
        return known[0] + ("" if known.end() == len(line) else " ...")
    return None


def last_words(line: str) -> str | None:
    """What a line says of a crash. A request may hold such a line too, so it counts only if the process then ends."""
    found = _LAST_WORDS.search(line)
    return found[0] if found else None
