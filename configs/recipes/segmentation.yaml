# Label every pixel of your own images, with a U-Net.
name: segmentation
model:
  arch: unet
data:
  path: scenes          # images/ and masks/, paired by file stem, perhaps under train/ and val/
  task: segmentation    # masks may hold class numbers, grey levels or colours
  ignore_label: 255     # beside class numbers, the pixels that do not count
  image_size: 128       # images are resized to this; with random_crop, it is the size of a patch
  augment: [flip]       # add random_crop to train on patches at full resolution
train:
  epochs: 30
  batch_size: 8         # of all ranks together
  optimizer: {name: adamw, lr: 1.0e-3}
  schedule: {name: cosine, warmup_steps: auto}
