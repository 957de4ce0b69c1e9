"""Planning: the host's work for one step, done once and shared by the layers of one spec."""
