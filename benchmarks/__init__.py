"""Workloads replayed against Warmslot and its peers. Run `python -m benchmarks --help`."""
