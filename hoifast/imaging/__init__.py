"""Pictures and masks: reading, cropping, compositing and PNG metadata."""
