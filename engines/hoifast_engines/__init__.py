"""The networks in inference form, and the back ends that run them."""
