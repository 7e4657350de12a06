"""The report: its data, and how the terminal shows it."""
