#!/usr/bin/env bash
# Rewrite requirements/ from pyproject.toml. Needs uv. Pins stay as they are unless you pass --upgrade.
set -euo pipefail

CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."

compile() {
    uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --generate-hashes \
        --no-annotate --custom-compile-command scripts/lock.sh --group build "$@"
}

compile --group dev --all-extras --output-file requirements/dev.txt "$@"
# Users get the very versions that the tests ran on.
compile --constraints requirements/dev.txt --output-file requirements/run.txt
