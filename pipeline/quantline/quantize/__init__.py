"""From choices to a `QuantizedGraph`: placement, grids, equalization and weight rounding."""
