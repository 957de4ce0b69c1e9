"""The built-in backends. Each is a plugin, and uses only the public API of `attn_registry`."""
