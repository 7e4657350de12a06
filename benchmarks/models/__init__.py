"""The benchmark models: where each comes from, its data, and what counts as a decision."""
