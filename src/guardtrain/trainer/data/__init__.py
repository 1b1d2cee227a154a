"""From files on disk to batches of tokens.

`dataset_folders` and `readers` choose the files. `readers` and `token_files` read them, on top of `guardtrain.text`
and `guardtrain.tables`. `store` tokenises them once into a memory-mapped cache, and `batches` cuts that into
sequences. `places` and `excerpts` go the other way, from a token back to its document.
"""
