"""A view of a process through /proc. All that it reports is untrusted input."""
