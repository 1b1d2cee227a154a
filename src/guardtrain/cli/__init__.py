"""The command line: Hydra entry, worker launch and subcommands."""
