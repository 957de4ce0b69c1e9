"""Running kernels in a child process, where a crash or a hang is only a finding."""
