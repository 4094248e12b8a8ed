# An ImageNet ResNet-18, fine-tuned on 300 small grey PNG files.
# To get them, and a copy of this spec: python -m fusefleet.configs.recipes.clothes example
# For photographs, point `data.path` at them and leave `image_size` out.
name: fine-tune
model:
  arch: resnet18
  weights: hf:timm/resnet18.a1_in1k
data:
  path: clothes
  image_size: 96
  augment: [flip]
train:
  epochs: 5
  batch_size: 32
  optimizer: {name: adamw, lr: 2.0e-3}
  schedule: {name: cosine, warmup_steps: auto}
