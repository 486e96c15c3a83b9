"""The `vebjax` command: one subcommand a file."""
