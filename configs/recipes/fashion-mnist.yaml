# ResNet-20 on all 60,000 Fashion-MNIST images, evaluated on the 10,000 test images.
name: fashion-mnist
model:
  arch: resnet20
data:
  builtin: fashion-mnist
  augment: [flip, {name: pad_crop, padding: 1}]
train:
  epochs: 8
  batch_size: 128
  optimizer: {name: sgd, lr: 0.15, momentum: 0.9, nesterov: true, weight_decay: 5.0e-4}
  schedule: {name: one_cycle}
  log_every: 50
fleet:
  ranks: 2
