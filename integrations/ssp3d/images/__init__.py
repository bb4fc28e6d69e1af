"""Reading, segmenting, cropping and normalizing images."""
