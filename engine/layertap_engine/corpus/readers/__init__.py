"""Read each input format. `formats.py` chooses the reader, and `source.py` opens and decodes the file."""
