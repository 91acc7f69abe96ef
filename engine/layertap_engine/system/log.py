"""Notices and warnings. The command line prints them, and a program can handle them as it likes."""

import logging

log = logging.getLogger("layertap")
