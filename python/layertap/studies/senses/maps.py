from layertap.studies.senses.induction import principal_plane as plane_of  # MOVED  # noqa
from layertap.studies.senses.induction import rotate_towards as turned_towards  # MOVED  # noqa
