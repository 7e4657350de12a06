"""Reading a YAML file into a validated config."""
