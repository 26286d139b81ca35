"""Studies on real photos: the repair, with painters whose answer is known, and the verb scorer."""
