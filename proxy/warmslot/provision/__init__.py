"""Finding or fetching what a server needs: the llama-server binary and a model's files.

These functions block, and raise `SetupError`. What is already here resolves with no network and no
large import; downloads, conversions and installs are `jobs`, each run in a child process.
"""

from warmslot.provision.models import ModelFiles, fetch_default_model, fetch_model, has_projector
from warmslot.provision.server import built_llama_server, find_llama_server, install_llama_server

__all__ = [
    "ModelFiles",
    "built_llama_server",
    "fetch_default_model",
    "fetch_model",
    "find_llama_server",
    "has_projector",
    "install_llama_server",
]
