"""How results leave the library: as text, notebook HTML, figures, JSON and files. Progress is shown from here too."""
