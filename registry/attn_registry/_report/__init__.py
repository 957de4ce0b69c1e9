"""`attn-registry report`: all that a maintainer needs from one machine, in one file."""
