"""Results as pictures. A sheet describes a result's charts, which are drawn into a file or into the report page."""
