"""The folder that `refine` writes, and the candidates among which a person then chooses."""
