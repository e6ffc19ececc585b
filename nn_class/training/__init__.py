"""Training of a network on rows distributed over a communicator, without file I/O."""
