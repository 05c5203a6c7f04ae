"""Take a model to other tools: its linearisation, its step responses and its ONNX graph."""
