"""The flags, defaults and rules of the servers that `check` knows. None of these modules imports its engine."""
