# A model for small images, trained with Muon to 94.5% on Fashion-MNIST.
name: airnet
model:
  arch: airnet_m
data:
  builtin: fashion-mnist
  augment:
    - {name: flip, alternate: true}
    - {name: pad_crop, padding: 2}
    - {name: random_erasing, p: 0.25}
train:
  epochs: 12
  batch_size: 256
  optimizer: {name: muon, lr: 0.03, momentum: 0.8, ns_steps: 3, weight_decay: 0.1}
  schedule: {name: poly, warmup_steps: auto}
  label_smoothing: 0.1
  tta: true
  eval_every: 940 # every fourth epoch
  log_every: 50
