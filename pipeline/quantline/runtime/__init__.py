"""The `Runtime` protocol, the runtimes behind it, and the compilers."""
