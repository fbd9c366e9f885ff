"""Other people's programs are run only in a network namespace that has nothing but loopback."""

import os
import subprocess
import sys

UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
_MARK = "WARMSLOT_BENCHMARK_ISOLATED"


def isolate() -> None:
    """Run this command again inside a new namespace, and return only there. Install everything first."""
    if _MARK not in os.environ:
        try:
            subprocess.run([*UNSHARE, "true"], check=True)
        except (OSError, subprocess.CalledProcessError):
            sys.exit("No network namespace could be made with `unshare`. Clients and peers never run outside one.")
        os.execvpe(UNSHARE[0], [*UNSHARE, sys.executable, *sys.orig_argv[1:]], os.environ | {_MARK: "1"})
    addresses = subprocess.run(["ip", "-oneline", "address"], check=True, capture_output=True, text=True).stdout
    if any(line.split()[1] != "lo" for line in addresses.splitlines()):
        sys.exit("This is not a fresh network namespace. Clients and peers never run outside one.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
