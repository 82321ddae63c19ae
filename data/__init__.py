"""The bundled digits. README.md has their credit."""
