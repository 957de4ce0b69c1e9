"""Which backends exist, and what they are called."""
