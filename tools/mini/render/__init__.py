"""A seeded renderer of a figure interacting with an object, with exact labels."""
