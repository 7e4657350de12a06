"""Other tools' keys, flags and spellings, translated into ours."""
