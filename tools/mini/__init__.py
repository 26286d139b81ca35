"""Renders the scenes of the bundled `mini` model, trains it, and measures it. See docs/mini.md."""
