"""From a step's lengths and page table to the `Batch` that a kernel plans with."""
