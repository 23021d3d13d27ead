"""This package generates kernels: it turns a problem and a configuration into source code and launches.

Generators import no driver and run nothing: that is the work of `anygemm.runtimes`. `family.py` defines the interface,
and `registry.py` lists the generators for each kind of device.
"""
