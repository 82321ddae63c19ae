"""Operating-system services: atomic files, aligned memory and resource limits."""
