"""The ONNX back end, which builds the forward pass as a graph for ONNX Runtime, on the CPU or on CUDA."""
