"""Trains GeCHO's ControlNet, then its LoRA. `plan` checks the input without torch, and `loop` trains."""
