"""One job from attach to detach, and recovery after a restart."""
