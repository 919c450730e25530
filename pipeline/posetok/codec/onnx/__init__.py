"""The parts from which a grammar builds its decoder as an ONNX graph."""
