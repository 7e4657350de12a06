"""Targets: tables of what a runtime can do in integers."""
