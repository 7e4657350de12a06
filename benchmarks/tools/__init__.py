"""The quantizers under test, each run in a process of its own."""
