"""`attachctl demo`: a small CUDA job, and the simulated driver that it uses without a GPU."""
