#!/usr/bin/env bash
# Set up what is missing, then run every check. Arguments go to pytest.
# TEST_SERVER=PATH runs the end-to-end tests on that llama-server.
set -euo pipefail

CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"
# The tests start Warmslot hundreds of times, and without cached bytecode each start takes half as long again.
unset PYTHONDONTWRITEBYTECODE

# The status page is tested in a browser.
if [[ -z ${CHROMIUM:-} && -z $(command -v chromium chromium-browser google-chrome) ]]; then
    if [[ $EUID == 0 && -f /etc/debian_version ]] && apt-get update -qq && apt-get install -yqq chromium >/dev/null; then
        echo "Installed Chromium."
    else
        playwright install --only-shell chromium
    fi
fi

python -m tests.support.models

set -x
ruff check
ruff format --check
mypy
lint-imports
shellcheck scripts/*.sh .ci/run
# Each file's tests share servers, so a file stays in one worker.
export OPENBLAS_NUM_THREADS=1
# Many tests wait more than they compute, so there are more workers than two cores would suggest.
exec pytest --numprocesses 3 --dist loadfile "$@"
