"""The stages in their order, with the steps that the bundled weights were given."""

from collections.abc import Callable

from tools.mini.train.diffusion import train_generate, train_inpaint
from tools.mini.train.loop import Run
from tools.mini.train.pose import train_pose
from tools.mini.train.segmenter import train_segmenter
from tools.mini.train.vae import train_decoder, train_vae
from tools.mini.train.verbs import train_verbs

# Every later stage but `verbs` needs `vae`, and `inpaint` needs `generate`. The rest can run side by side.
STAGES: dict[str, tuple[Callable[[Run, int], None], int]] = {
    "vae": (train_vae, 5500),
    "decoder": (train_decoder, 7000),
    "pose": (train_pose, 4000),
    "segmenter": (train_segmenter, 3000),
    "verbs": (train_verbs, 2000),
    "generate": (train_generate, 6400),
    "inpaint": (train_inpaint, 1500),
}
