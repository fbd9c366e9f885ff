#!/usr/bin/env bash
# Find a Python that is new enough, and have it prepare .venv. Usage: setup.sh run|dev
set -euo pipefail

if [[ $OSTYPE == msys* || $OSTYPE == cygwin* ]]; then
    echo "Warmslot runs on Linux and macOS. On Windows, run it in WSL." >&2
    exit 1
fi

scripts=$(dirname -- "${BASH_SOURCE[0]}")

for python in ${PYTHON:+"$PYTHON"} python3 python3.{14,13,12,11} python; do
    if "$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        exec "$python" -I "$scripts/environment.py" "${1:-dev}"
    fi
done

found=$(python3 --version 2>/dev/null) || found="no python3"
echo "Warmslot needs Python 3.11 or newer, and PATH has $found. Install one, or set PYTHON to its path." >&2
exit 1
