"""Kernel generators: a problem and a configuration in, source and launches out. They import no driver."""
