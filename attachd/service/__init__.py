"""The socket's server, and who may use it."""
