"""Stopping a job with ptrace, running a system call in it, and letting it go."""
