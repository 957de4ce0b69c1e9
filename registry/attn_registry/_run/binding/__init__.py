"""Binding: from a spec and a request to constructed kernels, once for each device and dtype."""
