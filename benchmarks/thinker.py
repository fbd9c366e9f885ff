"""A model with a token for each reasoning and tool-call marker, as real thinking models have."""

from pathlib import Path

import gguf
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

from benchmarks.support import models, templates
from warmslot.provision.files import exclusive, staged

TEMPLATE: Path = templates.path_of("thinker")
CONTEXT = 16384
# Each takes the place of a token that chat never uses.
MARKERS = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>\n",  # The server's grammar takes over only after the newline.
    "<filename>": "</tool_call>",
}


def model(source: Path) -> Path:
    path: Path = models.CACHE / f"thinking-{source.name}"
    with exclusive(path):
        if not path.exists():
            with staged(path) as scratch:
                _add_markers(source, scratch)
    return path


def _add_markers(source: Path, path: Path) -> None:
    reader, keys = gguf.GGUFReader(source), gguf.Keys.Tokenizer
    tokens, kinds = reader.fields[keys.LIST].contents(), reader.fields[keys.TOKEN_TYPE].contents()
    for unused, marker in MARKERS.items():
        place = tokens.index(unused)
        tokens[place], kinds[place] = marker, gguf.TokenType.USER_DEFINED
    architecture = reader.fields["general.architecture"].contents()
    changed = {
        f"{architecture}.context_length": MetadataDetails(gguf.GGUFValueType.UINT32, CONTEXT),
        keys.LIST: MetadataDetails(gguf.GGUFValueType.ARRAY, tokens),
        keys.TOKEN_TYPE: MetadataDetails(gguf.GGUFValueType.ARRAY, kinds),
    }
    copy_with_new_metadata(reader, gguf.GGUFWriter(path, architecture), changed, remove_metadata=())
