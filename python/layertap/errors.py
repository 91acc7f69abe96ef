"""The engine raises the public errors."""

from layertap_engine.system.errors import InputError as InputError, LayertapError as LayertapError
