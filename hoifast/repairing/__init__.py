"""The repair: a painter repaints regions of a picture, and a critic says which repaints to keep."""
