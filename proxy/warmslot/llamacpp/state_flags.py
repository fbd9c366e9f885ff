"""Which of llama-server's flags bear on the state that tokens leave in a slot. One that is not listed here does."""

from collections.abc import Sequence

from warmslot.llamacpp.flags import without

_SAMPLING = """
    --samplers --sampler-seq --sampling-seq -s --seed --temp --temperature --top-k --top-p --min-p --top-nsigma
    --top-n-sigma --xtc-probability --xtc-threshold --typical --typical-p --repeat-last-n --repeat-penalty
    --presence-penalty --frequency-penalty --dry-multiplier --dry-base --dry-allowed-length --dry-penalty-last-n
    --dry-sequence-breaker --adaptive-target --adaptive-decay --dynatemp-range --dynatemp-exp --mirostat --mirostat-lr
    --mirostat-ent -l --logit-bias --grammar --grammar-file -j --json-schema -jf --json-schema-file -r --reverse-prompt
"""
_SAMPLING_SWITCHES = "--ignore-eos -bs --backend-sampling -sp --special"

# These change a prompt's text, by which snapshots are found, or how a reply is parsed.
_CHAT = """
    --chat-template-kwargs --reasoning-format -rea --reasoning --reasoning-effort --reasoning-budget
    --reasoning-budget-message
"""
_CHAT_SWITCHES = """
    --jinja --no-jinja --reasoning-preserve --no-reasoning-preserve --skip-chat-parsing --no-skip-chat-parsing
    --prefill-assistant --no-prefill-assistant
"""

# These change no more than the rounding, which also differs from one batch to the next.
_HARDWARE = """
    -t --threads -tb --threads-batch -C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll -Cb --cpu-mask-batch -Crb
    --cpu-range-batch --cpu-strict-batch --prio-batch --poll-batch --numa -lm --load-mode -lzm --lazy-mode
    -b --batch-size -ub --ubatch-size -dev --device -ngl --gpu-layers --n-gpu-layers -ts --tensor-split -mg --main-gpu
    -ot --override-tensor -ncmoe --n-cpu-moe -ncffn --n-cpu-ffn --moe-cache-mib -fit --fit -fitt --fit-target
"""
_HARDWARE_SWITCHES = """
    --mlock --mmap --no-mmap -dio --direct-io -ndio --no-direct-io -cmoe --cpu-moe --repack -nr --no-repack --no-host
    -kvo --kv-offload -nkvo --no-kv-offload --op-offload --no-op-offload --mmproj-offload --no-mmproj-offload
    --warmup --no-warmup --check-tensors -cb --cont-batching -nocb --no-cont-batching
"""

# What follows from the layout is known only once a server is up. Shifted states have a scope of their own.
_CACHE = """
    --parallel --ctx-size --kv-unified-per-slot -fitc --fit-ctx -ctxcp --ctx-checkpoints --swa-checkpoints
    -cms --checkpoint-min-step --cache-reuse --keep -dt --defrag-thold
"""
_CACHE_SWITCHES = "--kv-unified --context-shift --no-context-shift --cache-prompt --no-cache-prompt"

# A draft model's cache is in the snapshot, so its file and its types count. N-grams leave nothing there.
_DRAFTS = """
    --spec-draft-n-min --spec-draft-p-min --draft-p-min --spec-ngram-mod-n-min --spec-ngram-mod-n-max
    --spec-ngram-mod-n-match --spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-simple-min-hits
    --spec-ngram-map-k-size-n --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits --spec-ngram-map-k4v-size-n
    --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits
"""
_DRAFT_SWITCHES = "--spec-default"

_SERVING = "--tags -to --timeout --sse-ping-interval --threads-http -lv --verbosity --log-verbosity --embd-normalize"
_SERVING_SWITCHES = "--metrics --perf --no-perf --offline -v --verbose --log-verbose --ui --webui --no-ui --no-webui"

HARMLESS_OPTIONS = frozenset(f"{_SAMPLING} {_CHAT} {_HARDWARE} {_CACHE} {_DRAFTS} {_SERVING}".split())
"""Each takes one value."""
HARMLESS_SWITCHES = frozenset(
    f"{_SAMPLING_SWITCHES} {_CHAT_SWITCHES} {_HARDWARE_SWITCHES} {_CACHE_SWITCHES} {_DRAFT_SWITCHES} "
    f"{_SERVING_SWITCHES}".split()
)


def bearing_on_state(args: Sequence[str]) -> list[str]:
    kept = []
    words = iter(without(args, HARMLESS_OPTIONS, HARMLESS_SWITCHES))
    for word in words:
        if word == "--spec-type":
            types = next(words, "").split(",")
            kept += [f"{word} {name}" for name in types if not name.startswith(("ngram", "none"))]
        else:
            kept.append(word)
    return kept
