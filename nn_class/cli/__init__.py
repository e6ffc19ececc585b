"""The command line, which is the only code that parses arguments, prints and exits."""
