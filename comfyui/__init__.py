"""hoifast's nodes for ComfyUI, which loads this folder by its path. hoifast itself loads when one runs."""

import sys
from pathlib import Path

import folder_paths

from .inputs import MODELS
from .pibg import PibgNode
from .repair import RepairNode

sys.path.insert(0, str(Path(__file__).with_name("packages")))  # where install.py puts hoifast
folder_paths.add_model_folder_path(MODELS, str(Path(folder_paths.models_dir, MODELS)))

NODE_CLASS_MAPPINGS = {"HoifastRepair": RepairNode, "HoifastPIBG": PibgNode}
NODE_DISPLAY_NAME_MAPPINGS = {"HoifastRepair": "Repair (hoifast)", "HoifastPIBG": "PIBG (hoifast)"}
