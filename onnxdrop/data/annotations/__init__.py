"""The true objects of images: COCO's annotations, YOLO's text files, or arrays."""
