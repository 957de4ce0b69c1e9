"""Checking a server's launch flags. The flags are SGLang's."""
