"""The command line.

`main` hands a subcommand to `commands`, and anything else to `hydra_app`, which composes the config. `jobs`
checks it and tokenises the data, `launch` starts one `worker` for each rank, and `views` prints the result.
`sweep` and `ledger` do the same for many jobs under any Hydra launcher.

Only workers and some subcommands import torch, so a mistake in a command is refused within about a second.
"""
