"""The C that runs in the job, and the code that maps, reads and unmaps it."""
