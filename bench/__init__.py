"""The demo and the benchmarks. `python -m bench --help` lists them."""
