"""What is in a picture: people, their joints, objects, contacts and the quality score."""
