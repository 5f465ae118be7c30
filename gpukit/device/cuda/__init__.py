"""The GPU: the only code that imports PyCUDA and NVIDIA's bindings."""
