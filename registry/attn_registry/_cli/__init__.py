"""The `attn-registry` command."""
