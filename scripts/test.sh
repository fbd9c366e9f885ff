#!/usr/bin/env bash
# Set up what is missing, then run the checks. Arguments go to pytest: `-m slow` runs the tests that are left out.
# TEST_SERVER=PATH runs the end-to-end tests on that llama-server.
set -euo pipefail

CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."

has_chromium() {
    [[ -n ${CHROMIUM:-} || -n $(command -v chromium chromium-browser google-chrome) ]]
}

# The status page is tested in a browser. Each step before the tests uses one core, so they run in pairs.
if ! has_chromium && [[ $EUID == 0 && -f /etc/debian_version ]]; then
    apt-get update -qq && apt-get install -yqq chromium >/dev/null &
fi
scripts/setup.sh dev
wait
export PATH="$PWD/.venv/bin:$PATH"
# The tests start Warmslot hundreds of times, and without cached bytecode each start takes half as long again.
unset PYTHONDONTWRITEBYTECODE

has_chromium || playwright install --only-shell chromium

set -x
# The tests run on Linux alone, so the types are checked as on a Mac. Only platform/ has branches that this skips.
{ mypy --platform darwin && mypy --platform linux --cache-dir .mypy_cache/linux proxy/warmslot/platform; } &
mypy=$!
python -m benchmarks.support.models
ruff check
ruff format --check
lint-imports
shellcheck scripts/*.sh .ci/run
wait "$mypy"
# Each file's tests share servers, so a file stays in one worker. The long end-to-end files go first.
export OPENBLAS_NUM_THREADS=1
# Many tests wait more than they compute, so there are more workers than two cores would suggest.
exec pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder "$@"
