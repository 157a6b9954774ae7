# YOLOX-Nano, judged by COCO mAP. Needs pycocotools. Point the paths at your model and pictures.
# `python boxes_from_masks.py MASKS boxes` makes labels from masks that number the people.
model: yolox_nano.onnx
input: {color: bgr, divide_by: 1, resize: pad, interpolation: opencv}
data:
  images: images
  masks: boxes  # a .txt file with each image's name
metric: coco.py:CocoMAP
max_loss: 0.02
