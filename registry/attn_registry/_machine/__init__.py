"""Where platforms come from: names, this machine and snapshots. No torch import, no CUDA start-up."""
