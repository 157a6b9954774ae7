# PP-LiteSeg on Cityscapes. Export it with PaddleSeg's tools/export.py, then point the three paths at your own files.
# Needs the `paddle` extra. The normalization is read from the export's deploy.yaml.
model: pp_liteseg_inference_model
input:
  shape: [1, 3, 512, 1024]  # the size that you deploy at; or {min: [...], opt: [...], max: [...]}
data:
  images: cityscapes/leftImg8bit/val  # or a PaddleSeg list file, which names the masks too
  masks: cityscapes/gtFine/val  # the *_labelTrainIds.png files are used
max_miou_loss: 0.01
max_class_iou_loss: 0.05
output: results/ppliteseg
