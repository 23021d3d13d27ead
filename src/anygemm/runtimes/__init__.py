"""This package has one runtime for each kind of device.

A runtime describes its device, compiles and loads kernels, allocates memory, queues launches and times them. `runtime`
defines the interface, and `registry` finds the runtime for a device's name.
"""
