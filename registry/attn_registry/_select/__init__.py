"""Which backend serves a spec. Nothing here imports torch or runs a constructor."""
