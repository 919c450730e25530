"""Motion in the files that other programs open: arrays, BVH, TRC, video and GIF."""
