"""Trains GeCHO's ControlNet, then its LoRA. `config` checks the input without torch, and `loop` trains."""
