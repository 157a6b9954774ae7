# PP-HumanSeg. Point the paths at your export and at photographs of people.
# Needs the `paddle` extra. The export's deploy.yaml gives the size and normalization; what is set here replaces it.
model: human_pp_humansegv1_lite_inference_model
input:
  shape: [1, 3, 224, 398]  # the size that you deploy at
  mean: 0.5
  std: 0.5
data:
  images: people/images
  # masks: people/masks  # 0 and 1, or 0 and 255
output: results/pphumanseg
