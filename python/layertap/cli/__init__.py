"""The command line. Modules here import only click until a command runs."""
