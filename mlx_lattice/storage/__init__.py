"""How the project keeps its own files: whole or not at all, with a version and a checksum."""
