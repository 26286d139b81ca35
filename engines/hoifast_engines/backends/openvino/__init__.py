"""The `openvino` engine: the networks as OpenVINO graphs, on the CPU."""
