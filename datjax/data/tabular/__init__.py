"""Tables, from a file or a frame, as labels and rows of numbers."""
