"""The implementation of each command, as a function independent of the command line."""
