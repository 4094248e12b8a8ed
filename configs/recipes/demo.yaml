# A first job: ResNet-20 on the 6,000 Fashion-MNIST images that ship with the package.
name: demo
model:
  arch: resnet20
data:
  builtin: fashion-mnist-sample
train:
  epochs: 4
  batch_size: 64
  optimizer: {name: sgd, lr: 0.1, momentum: 0.9, nesterov: true, weight_decay: 5.0e-4}
  schedule: {name: one_cycle}
fleet:
  ranks: 2
