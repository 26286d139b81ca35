import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hoifast.errors import HoifastError, InputError
from hoifast.perception.pose import PoseModel, crop, crop_windows, decode
from tests.perception import toys
from tests.support.checkpoints import SHARED, needs_shared
from tests.support.rtmpose import export_rtmpose, mmpose_apis, needs_mmpose, random_rtmpose

SIZE = (256, 192)
# The skier as COCO's annotators boxed her; a wide box; one that leaves the photo.
BOXES = np.array([[280.79, 44.73, 499.49, 391.41], [100, 200, 600, 330], [500, -20, 700, 300]], np.float32)


@needs_mmpose
@needs_shared
@pytest.mark.usefixtures("recwarn")  # swallows mmpose's warnings, which override any filter
def test_crops_and_joints_equal_mmposes(tmp_path):
    photo = np.array(Image.open(SHARED / "coco" / "000000000785.jpg"))
    model = random_rtmpose("t")
    path = export_rtmpose(tmp_path / "rtmpose.onnx", model)
    inputs = []
    model.backbone.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    samples = mmpose_apis().inference_topdown(model, photo[..., ::-1].copy(), BOXES)  # it takes BGR
    positions = np.concatenate([sample.pred_instances.keypoints for sample in samples])
    confidences = np.concatenate([sample.pred_instances.keypoint_scores for sample in samples])
    assert np.ptp(confidences, axis=0).min() > 1e-3, "the oracle should depend on what it is shown"

    crops = torch.stack([crop(photo, window, SIZE) for window in crop_windows(BOXES, SIZE)])
    # mmpose's warp is in float32, which tips a few pixels into the next of 255 levels.
    torch.testing.assert_close(crops, inputs[0], atol=1.01 / 57, rtol=0)
    assert (crops != inputs[0]).float().mean() < 0.01

    joints = PoseModel.load(path)([photo] * len(BOXES), BOXES)
    np.testing.assert_allclose(joints[..., :2], positions, atol=1e-3)
    np.testing.assert_allclose(joints[..., 2], confidences, atol=1e-3)


@needs_mmpose
def test_decoding_equals_mmposes_for_confidences_over_one_and_under_zero():
    mmpose_apis()
    from mmpose.codecs import SimCCLabel

    generator = torch.Generator().manual_seed(0)
    shift = torch.linspace(-5, 0, 17)[:, None]
    x, y = (torch.randn(2, 17, 2 * side, generator=generator) + shift for side in SIZE[::-1])
    positions, confidences = SimCCLabel(SIZE[::-1]).decode(x.numpy(), y.numpy())
    assert confidences.min() < 0 and confidences.max() > 1
    joints = decode(x, y, np.array([[0.0, 0, 192, 256]] * 2))
    np.testing.assert_allclose(joints, np.dstack([positions, confidences]), atol=1e-9)


@given(*[st.floats(-500, 500)] * 2, *[st.floats(0, 900)] * 2)
def test_a_window_is_the_least_of_its_aspect_around_the_padded_box(x, y, width, height):
    [(left, top, across, down)] = crop_windows([[x, y, x + width, y + height]], SIZE)
    assert (left + across / 2, top + down / 2) == pytest.approx((x + width / 2, y + height / 2), abs=1e-6)
    assert across / down == pytest.approx(192 / 256)
    assert min(across / max(width, 1), down / max(height, 1)) == pytest.approx(1.25)


@pytest.mark.parametrize("batch", [None, 1, 2])
def test_each_person_is_read_from_their_own_image(tmp_path, batch):
    model = PoseModel.load(toys.export(toys.Brightest(), tmp_path / "pose.onnx", batch=batch))
    spots = [(20, 30), (70, 25), (45, 60)]
    images = [toys.painted((90, 100), ("person", x - 1, y - 1, x + 2, y + 2)) for x, y in spots]
    boxes = [(x - 10, y - 25, x + 20, y + 15) for x, y in spots]
    joints = model([image.permute(1, 2, 0).contiguous().numpy() for image in images], boxes)
    assert joints.shape == (3, 17, 3)
    np.testing.assert_allclose(joints[:, 0, :2], spots, atol=1.01)
    np.testing.assert_allclose(joints[..., 2], (255 - 123.675) / 58.395 / 4, rtol=1e-5)


@pytest.mark.parametrize(
    "network", [toys.Brightest(joints=21), toys.NearestColour()], ids=["hand", "segmenter"]
)
def test_another_kind_of_network_is_refused(tmp_path, network):
    with pytest.raises(InputError, match="not a SimCC model of 17 joints"):
        PoseModel.load(toys.export(network, tmp_path / "other.onnx"))


def test_a_cut_off_file_is_refused_in_one_line(tmp_path, pose_file, capfd):
    path = tmp_path / "cut.onnx"
    path.write_bytes(pose_file.read_bytes()[:200])
    with pytest.raises(InputError, match=r"^.*cut\.onnx is not an ONNX model.*$"):
        PoseModel.load(path)
    assert capfd.readouterr() == ("", "")


def test_nan_from_the_network_is_an_error():
    model = PoseModel(lambda crops: (torch.full((1, 17, 384), torch.nan), torch.ones(1, 17, 512)), SIZE)
    with pytest.raises(HoifastError, match="NaN"):
        model([np.zeros((8, 8, 3), np.uint8)], [(0, 0, 8, 8)])
