# Classify your own photographs, by fine-tuning an ImageNet ResNet-18.
name: photos
model:
  arch: resnet18                      # or resnet34, resnet50, mobilenet_v2...
  weights: hf:timm/resnet18.a1_in1k   # they must fit `arch`; leave this out to train from scratch
  multipliers: [{layers: fc, lr_mult: 10}]   # the new head learns faster; mobilenet_v2 calls it `classifier`
data:
  path: photos                        # a folder for each class, perhaps under train/ and val/; or a CSV of path,label
  val_fraction: 0.1                   # held out, where there is no val/
  augment: [{name: random_resized_crop, scale: [0.5, 1.0]}, flip]
train:
  epochs: 10
  batch_size: 32                      # of all ranks together
  optimizer: {name: adamw, lr: 3.0e-4}
  schedule: {name: cosine, warmup_steps: auto}
