"""Checking a server's launch command. Each engine's flags, defaults and rules arrive through an entry point."""
