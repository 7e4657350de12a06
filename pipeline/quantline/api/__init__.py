"""The jobs, as functions. The command line is a thin layer over these."""
