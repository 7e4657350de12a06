"""Writers that turn a `QuantizedGraph` into a file format."""
