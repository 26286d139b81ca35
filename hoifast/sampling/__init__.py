"""The denoising loop, its samplers, and the guidance that is handed to it."""
