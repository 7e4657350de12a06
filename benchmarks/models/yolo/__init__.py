"""A small YOLO-style detector, trained on drawn shapes when it is first needed."""
