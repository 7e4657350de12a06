"""Models that run step by step: a voice detector, recurrent classifiers and a text decoder."""
