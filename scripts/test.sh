#!/usr/bin/env bash
# Set up what is missing, then run every check. Arguments go to pytest.
set -euo pipefail

CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"

set -x
ruff check
ruff format --check
mypy
lint-imports
shellcheck scripts/*.sh .ci/run
exec pytest "$@"
