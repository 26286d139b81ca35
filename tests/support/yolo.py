"""A YOLO export, built by hand, whose answer is given."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SIDE = 64


def write_yolo(path, boxes, names=("hand",), prototypes=None, **metadata):
    """An export that always finds `boxes`: (x1, y1, x2, y2, score, class) in its input of 64 × 64 pixels.

    With `prototypes` [len(boxes), h, w] it segments, and box k has the logits `prototypes[k]`.
    """
    boxes = np.array(boxes, np.float32).reshape(-1, 6)
    scores = np.eye(len(names))[boxes[:, 5].astype(int)] * boxes[:, 4:5]
    columns = [(boxes[:, :2] + boxes[:, 2:4]) / 2, boxes[:, 2:4] - boxes[:, :2], scores]
    columns += [] if prototypes is None else [np.eye(len(boxes))]
    outputs = {"output0": np.pad(np.hstack(columns), [(0, 84 - len(boxes)), (0, 0)]).T}
    outputs |= {} if prototypes is None else {"output1": np.array(prototypes)}
    graph = helper.make_graph(
        [
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.float32(value[None])))
            for name, value in outputs.items()
        ],
        "yolo",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, SIDE, SIDE])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    task = "detect" if prototypes is None else "segment"
    helper.set_model_props(model, {"task": task, "names": str(dict(enumerate(names)))} | metadata)
    onnx.save(model, path)
    return path
