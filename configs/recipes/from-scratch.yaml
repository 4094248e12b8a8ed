# The job of fine-tune with no starting weights, to compare it with.
# Its solver is the best of those that were tried for this length. The images: see fine-tune.
name: from-scratch
model:
  arch: resnet18
data:
  path: clothes
  image_size: 96
  augment: [flip]
train:
  epochs: 5
  batch_size: 32
  optimizer: {name: sgd, lr: 0.02, momentum: 0.9, nesterov: true}
  schedule: {name: cosine, warmup_steps: auto}
