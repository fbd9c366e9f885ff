#!/usr/bin/env bash
# Set up what is missing, then serve. Options are those of `warmslot serve`.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)

"$root/scripts/setup.sh" run
exec "$root/.venv/bin/warmslot" serve "$@"
