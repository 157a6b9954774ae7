# A model with one output, of depth in metres. Point the paths at yours.
model: depth.onnx
data:
  images: images
  masks: depths  # a .npy or .png file with each image's name
metric: depth.py:AbsRel
max_loss: 0.005  # how much AbsRel may grow
