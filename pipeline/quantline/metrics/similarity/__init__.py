"""How alike two folders of images or arrays are."""
