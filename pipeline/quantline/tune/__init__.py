"""The search over plans. It only edits choices, and measures what they give."""
