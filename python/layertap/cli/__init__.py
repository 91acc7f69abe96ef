"""The command line. To keep `--help` quick, it imports little but click and the flags until a command runs."""
