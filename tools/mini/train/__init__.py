"""The stages that train every network of `mini` from the renderer."""
