"""Installing clients and peers, outside the repository and each apart from the others."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.support import programs


@dataclass(frozen=True)
class PyPI:
    name: str
    version: str

    def install(self, folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [str(folder / "bin" / "python"), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, f"{self.name}=={self.version}"], check=True, stdout=sys.stderr)

    def programs(self, folder: Path) -> Path:
        return folder / "bin"


@dataclass(frozen=True)
class Npm:
    name: str
    version: str

    def install(self, folder: Path) -> None:
        npm = ["npm", "install", "--prefix", str(folder), "--no-audit", "--no-fund", "--loglevel", "error"]
        subprocess.run([*npm, f"{self.name}@{self.version}"], check=True, stdout=sys.stderr)

    def programs(self, folder: Path) -> Path:
        return folder / "node_modules" / ".bin"


@dataclass(frozen=True)
class Conda:
    name: str
    version: str

    def install(self, folder: Path) -> None:
        programs.install(folder, f"{self.name} =={self.version}", "llama.cpp * cpu*")

    def programs(self, folder: Path) -> Path:
        return folder / "bin"


PACKAGES: dict[str, PyPI | Npm | Conda] = {
    "sglang-router": PyPI("sglang-router", "0.3.2"),
    "smg": PyPI("smg", "1.13.0"),
    "litellm": PyPI("litellm[proxy]", "1.108.22"),
    "llama-cpp-python": Conda("llama-cpp-python", "0.3.16"),
    "langchain": PyPI("langchain-openai", "1.8.11"),
    "pydantic-ai": PyPI("pydantic-ai-slim[openai]", "2.82.0"),
    "llm": PyPI("llm", "0.36"),
    "aider": PyPI("aider-chat", "0.86.2"),
    "opencode": Npm("opencode-ai", "1.19.5"),
    "codex": Npm("@openai/codex", "0.177.3"),
    "claude": Npm("@anthropic-ai/claude-code", "2.1.358"),
    "qwen": Npm("@qwen-code/qwen-code", "0.24.4"),
}


def installed(name: str, root: Path | None = None) -> Path:
    """The folder of a package's programs. It is installed if it has not been."""
    package = PACKAGES[name]
    folder = (root or programs.FOLDER).resolve() / f"{name}-{package.version}"
    if not (done := folder / ".installed").exists():
        folder.mkdir(parents=True, exist_ok=True)
        package.install(folder)
        done.touch()
    return package.programs(folder)
