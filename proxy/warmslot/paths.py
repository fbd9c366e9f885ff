"""Where Warmslot keeps its files."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    """The folder for installed servers, converted models and the default state."""
    chosen = os.environ.get("WARMSLOT_HOME")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_data_path("warmslot")


def instances() -> Path:
    """Holds the state folders of `warmslot-server`, two levels down: by what is served, and then by number."""
    return home() / "instances"
