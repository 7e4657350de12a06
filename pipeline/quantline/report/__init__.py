"""The report: its data, and how the terminal and the HTML page show it."""
