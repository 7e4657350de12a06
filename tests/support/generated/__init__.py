"""Small random graphs from a seed, and a trial of the quantizer on each."""
