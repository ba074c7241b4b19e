"""A saved model as an ONNX file. Its modules need the libraries of the extra `onnx`."""
