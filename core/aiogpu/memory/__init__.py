"""Memory: `Data`, the array arguments of jobs, device and pinned pools, and the copies between them."""
