"""The forward pass as an ONNX graph, on the CPU or on CUDA."""
