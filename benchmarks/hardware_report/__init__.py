"""The hardware report, which `benchmarks/hardware.py` runs. It uses only public names of omni-core and omni_io."""
