"""The flags of every command but `extract`. These modules import nothing heavy, so that `--help` is quick."""
