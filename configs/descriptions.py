"""The help that an editor shows for a spec. The key "" describes a section itself; subclasses inherit their keys."""

from fusefleet.configs import ops
from fusefleet.configs.sections import augment, comms, data, fleet, losses, model, reading, safety, train
from fusefleet.configs.spec import JobSpec
from fusefleet.configs.sweep import Distribution, SweepSpec

_ADAPT_VECTORS = "`false` leaves biases and the weights of norms at the plain rate."
_WARMUP = "Step k of a warm-up of n takes k/n of the rate. `auto` is 5% of the run."
_DROP = "The factor of each drop."
_MIN_LR = "The rate at the end."
_CHANCE = "The share of the samples that get it."
_BIAS = "Whether it adds a bias."
_LR_MULT = "Scales the learning rate: a number, or [for weights, for biases and BN]."
_DECAY_MULT = "Scales the weight decay: a number, or [for weights, for biases and BN]."

DESCRIPTIONS: dict[type, dict[str, str]] = {
    JobSpec: {
        "": "A fusefleet job. Only `model` and `data` are required.",
        "name": "What to call the job.",
        "seed": "Decides the starting weights, the order of samples, augmentation and dropout.",
        "model": "The network and its starting weights.",
        "data": "Where the samples come from, and how they are augmented.",
        "train": "The length of the run, the solver and its schedule.",
        "fleet": "How many ranks there are, and who starts them.",
        "comms": "How the ranks exchange their gradients.",
        "guard": "What is done about NaN, Inf and stalls.",
        "checkpoint": "Which checkpoints are saved and kept, beside those of the start, each epoch and the end.",
    },
    model.ModelSpec: {
        "": "Give one of `arch`, `layers` and `file`.",
        "arch": "A built-in model.",
        "levels": "For `unet2d`, `unet3d` and `resnet3d`: a list of `{filters, kernel, stride}`. Planned by default.",
        "layers": "Your own list of layers.",
        "file": "A PyTorch model, as written by `fusefleet convert`.",
        "weights": "Starting weights: a safetensors file, a checkpoint, `hf:OWNER/NAME` or `job:ID/best`.",
        "init": "The distribution of initial weights. By default, as in torchvision.",
        "zero_gamma": "Start each residual branch's last norm at 0, like torchvision's `zero_init_residual`.",
        "freeze": "Names or shell patterns of layers that do not learn. Their BN uses its running statistics.",
        "multipliers": "A list of `{layers, lr_mult, decay_mult}` that scale the learning rate and weight decay.",
        "batch_norm": "For every BN layer that does not say otherwise.",
    },
    model.Level: {
        "": "One level of a planned model.",
        "filters": "Of each of its convs.",
        "kernel": "[height, width] or [depth, height, width].",
        "stride": "For each axis, how much smaller its maps are than those of the level above.",
    },
    model.BatchNormSpec: {
        "": "Batch norm, as in PyTorch.",
        "sync": "Normalise over the global batch, not each rank's share. `auto` does so below 16 samples a rank.",
        "momentum": "The share of each batch in the running statistics.",
        "eps": "Added to the variance.",
    },
    model.Multiplier: {
        "": "Give `lr_mult`, `decay_mult` or both.",
        "layers": "Names or shell patterns. A name also selects all that lies under it.",
        "lr_mult": _LR_MULT,
        "decay_mult": _DECAY_MULT,
    },
    ops.Init: {
        "": "How weights are drawn.",
        "name": "The distribution. `identity` passes the input on; `whiten` decorrelates images, and stays fixed.",
        "fan": "Which fan sets the variance. By default `mean` for xavier, and else `in`.",
        "std": "The deviation of `gaussian` or `uniform`, in place of one from the fan.",
        "value": "The constant, or the mean of the draws. By default 0.",
    },
    ops.LayerKeys: {
        "name": "The prefix of its tensors' names.",
        "inputs": "Earlier layers, or `input` for the images. By default, the layer above.",
        "init": "How its weights are drawn. By default, as in `model.init`.",
        "lr_mult": _LR_MULT,
        "decay_mult": _DECAY_MULT,
        "stop_gradient": "It learns, but its inputs get no gradient from it.",
        "output": "It is output 1, 2, ... of the model, for deep supervision by `train.output_weights`.",
    },
    ops.ConvKeys: {
        "filters": "Output channels: a number, or `classes`.",
        "kernel": "The filter's size: a number, or one for each axis.",
        "stride": "The step between windows: a number, or one for each axis.",
        "padding": "Zeros around the input: a number, a number or [low, high] for each axis, or `same`.",
        "dilation": "The step between a filter's taps: a number, or [height, width].",
        "groups": "Channels are split into this many groups, which do not mix.",
        "algorithm": "How it is computed. `auto` chooses for each pass.",
    },
    ops.BatchNormKeys: {
        **{key: f"By default, `model.batch_norm.{key}`." for key in ("eps", "momentum", "sync")},
        "debias": "Correct the running statistics for their start, as Caffe does.",
        "fix_gamma": "Hold gamma at 1.",
        "use_global_stats": "Normalise with the running statistics in training too, and leave them alone.",
    },
    ops.ConvLayer: {"": "A convolution.", "bias": _BIAS},
    ops.ConvTransposeLayer: {
        "": "A transposed convolution.",
        "bias": _BIAS,
        "output_padding": "Rows and columns added at the end of the output; fewer than the stride.",
    },
    ops.BatchNormLayer: {"": "Batch norm.", "stride": "Keep every n-th pixel, after taking statistics over all."},
    ops.ConvBnLayer: {
        "": "A convolution with no bias, then batch norm, then the residual, then ReLU.",
        "bn_stride": "Keep every n-th pixel, after taking statistics over all.",
        "residual": "An earlier layer, whose output is added after the BN.",
        "relu": "End with a ReLU.",
    },
    ops.ReluLayer: {"": "max(x, 0); `relu6` also stops at 6."},
    ops.ActivationLayer: {"": "PyTorch's function of this name."},
    ops.GeluLayer: {
        "": "x times the normal distribution's integral.",
        "approximate": "`tanh` is PyTorch's other formula.",
    },
    ops.LeakyReluLayer: {"": "x, or below 0 a multiple of it.", "slope": "That multiple."},
    ops.PreluLayer: {"": "A leaky ReLU that learns its slope, from 0.25.", "per_channel": "A slope for each channel."},
    ops.EluLayer: {"": "x, or below 0 alpha × (exp(x) − 1).", "alpha": "How far below 0 it reaches."},
    ops.NormKeys: {"eps": "Added to the variance.", "affine": "Learn a gamma and a beta for each channel."},
    ops.InstanceNormLayer: {"": "Normalises each channel of each sample."},
    ops.GroupNormLayer: {
        "": "Normalises groups of channels in each sample.",
        "groups": "They must divide the channels.",
    },
    ops.LayerNormLayer: {"": "Normalises the channels of each pixel."},
    ops.MultiplyLayer: {"": "The product of two or more `inputs`. One with a single pixel or channel is broadcast."},
    ops.SliceLayer: {
        "": "Some of the channels.",
        "start": "The first that is kept, counted from 0.",
        "stop": "The one after the last that is kept. By default, all from `start` are.",
    },
    ops.AddLayer: {"": "The sum of two or more `inputs` of one shape."},
    ops.ConcatLayer: {"": "Two or more `inputs`, joined along the channels."},
    ops.PoolLayer: {
        "": "The largest or the mean of each window.",
        "kernel": "The window: a number, or one for each axis.",
        "stride": "The step between windows. By default, the kernel.",
        "padding": "At most half the kernel. It counts in an average.",
    },
    ops.GlobalAvgPoolLayer: {"": "The mean of each channel."},
    ops.GlobalMaxPoolLayer: {"": "The largest value of each channel."},
    ops.AdaptiveAvgPoolLayer: {"": "Averages each map down to a size.", "size": "A number, or one for each axis."},
    ops.ResizeLayer: {
        "": "PyTorch's `interpolate`, to any size.",
        "size": "A number, or one for each axis.",
        "like": "In place of `size`: the layer whose size it takes, or `input`.",
        "mode": "How new pixels are made.",
        "align_corners": "The corner pixels' centres stay where they are.",
    },
    ops.UpsampleLayer: {
        "": "Enlarges each map.",
        "scale": "A whole number, or one for each axis.",
        "mode": "`bilinear` is PyTorch's, without `align_corners`.",
    },
    ops.PadLayer: {"": "Adds zeros at the bottom and right.", "multiple": "Up to a multiple of this size."},
    ops.CropLayer: {"": "Keeps the top left.", "like": "The layer whose size it takes, or `input`."},
    ops.DropoutLayer: {"": "Zeroes values at random, in training.", "rate": "The share that is zeroed."},
    ops.DropPathLayer: {
        "": "Stochastic depth: zeroes whole samples, in training.",
        "rate": "The share that is zeroed.",
    },
    ops.LinearLayer: {
        "": "A fully connected layer. It flattens in C, H, W order.",
        "features": "Outputs: a number, or `classes`.",
        "bias": _BIAS,
    },
    data.DataSpec: {
        "": "Give either `path` or `builtin`.",
        "path": "A folder, a table, an HDF5 or NPZ file, or an upload's name.",
        "builtin": "Instead of `path`: `fashion-mnist-sample`, `fashion-mnist` or `synthetic`.",
        "samples": "The size of `synthetic`, by default 1024.",
        "task": "`classification` (the default), `multilabel`, `regression` or `segmentation`.",
        "images": "A folder or pattern of images. For a table, the folder that its names refer to.",
        "masks": "A folder or pattern of masks, to go with `images`.",
        "layout": "Where each split lies, or `literal` for no guessing.",
        "columns": "A table's `path`, `label`, `split` and `group` columns.",
        "mask_values": "The class of each mask value, or `numbers` if the values are class numbers.",
        "mask_format": "How masks store their values.",
        "ignore_label": "The class number in masks that counts in no loss or score.",
        "image_size": "The model's input: a number, [height, width], or a volume's patch as [depth, height, width].",
        "volumes": "Whether the samples are 3-D.",
        "spacing": "The [depth, height, width] in mm to which scans are resampled.",
        "normalise": "For volumes: `dataset`, `zscore` or `ct`, or a list with one for each channel.",
        "foreground_share": "The share of patches centred on a label. By default 0.33 for volumes, else 0.",
        "fill_nan": "Replaces NaN and Inf in volumes, which are otherwise refused.",
        "resize": "`whole` stretches an image, and `crop` takes its middle.",
        "channels": "Converts image files to 1 or 3 channels. By default 3 if any is in colour.",
        "channels_first": "Whether arrays are N×C×H×W. Needed only if their shape is ambiguous.",
        "pages": "Read a file's pages as `channels` or `depth`, or read only the `first`.",
        "transparency": "Lay images on `white` or `black`, `drop` alpha, or keep it as a `channel`.",
        "pixel_type": "The images' numeric type.",
        "pixel_range": "[black, white], or `type` for the type's whole range.",
        "classes": "The number of classes, labels or targets, or their names in order.",
        "val_fraction": "The share held out if the data has no validation split. 0 turns evaluation off.",
        "split": "How samples are chosen for `val_fraction`.",
        "shuffle": "Take a new order each epoch.",
        "sampling": "`balanced` draws rare classes, labels or amounts as often as common ones.",
        "augment": "Augmentations, each a name or {name, ...}.",
        "mean": "A number, or one for each channel. By default from the starting weights, else measured.",
        "std": "The deviation, given like `mean`.",
        "found": "Written by fusefleet, to mark the values that it detected.",
    },
    reading.Layout: {
        "": "Where each split lies.",
        "train": "The samples to train on.",
        "val": "The samples to validate on.",
        "test": "Only `fusefleet evaluate` reads these.",
    },
    reading.SplitLocation: {
        "images": "A folder of class folders, a folder or a pattern of images, or an array's name.",
        "labels": "A folder or a pattern of masks, or an array's name.",
    },
    reading.Columns: {
        "": "Each is a column's name, or its number from 1.",
        "path": "The image's path or id.",
        "label": "The class, labels, amount or mask's path. A list names a column for each class, label or target.",
        "split": "Holds `train`, `val` or `test`.",
        "group": "Rows with the same value stay on one side of the split.",
    },
    reading.SplitSpec: {
        "": "How samples are chosen for `val_fraction`.",
        "seed": "Decides which samples are held out.",
        "by": "`content` is stable as the data grows. `position` is not, but holds out the exact share.",
        "group_by": "Keeps groups on one side: a column, `folder`, or {pattern: REGEX}.",
        "folds": "Instead of `val_fraction`: the number of stratified folds.",
        "fold": "The fold to validate on, from 0.",
    },
    reading.NamePattern: {"": "Groups by a part of the file's name.", "pattern": "Its first group, or all it matches."},
    reading.MaskFormat: {
        "": "How the masks store their values.",
        "channel": "`value` is a grey level, a colour or a palette's index; `colour` looks the index up; or `alpha`.",
        "match": "`nearest` gives a blurred pixel the class of the nearest of `mask_values`.",
        "palette": "The colour of each index in a predicted mask.",
    },
    augment.Flip: {"alternate": "Mirror each image in every other epoch, so that two epochs show both of its sides."},
    augment.PadCrop: {"padding": "Pixels on each side."},
    augment.RandomCrop: {"patches": "Of each image in an epoch. `auto` is as many as its area holds."},
    augment.RandomResizedCrop: {
        "scale": "The least and the most of the image's area.",
        "ratio": "The least and the most of the box's shape, relative to the shape that evaluation gives the model.",
        "stretch": "Under the resize rule `whole`, a box is stretched as its whole image is. `false` never stretches.",
    },
    augment.ColorJitter: {
        **dict.fromkeys(("brightness", "contrast", "saturation"), "It is scaled by a factor within 1 ± this."),
        "hue": "It is turned by up to this part of a circle.",
    },
    augment.Cutout: {"size": "The square's side. By default, half of the image's shorter side."},
    augment.Mixup: {"alpha": "Higher blends more."},
    augment.CutMix: {"alpha": "Higher gives boxes nearer half of the area.", "p": _CHANCE},
    augment.Affine: {
        "degrees": "The most that it turns, either way.",
        "scale": "The least and the most that it enlarges by.",
        "shear": "The most that it leans, in degrees.",
        "translate": "The most that it shifts, as a share of each side.",
        "p": _CHANCE,
    },
    augment.Elastic: {
        "cells": "Of the grid, along each side.",
        "strength": "The most that a point moves, as a share of a cell.",
        "p": _CHANCE,
    },
    augment.RandomErasing: {
        "scale": "The least and the most of the image's area.",
        "ratio": "The least and the most of the box's width over its height.",
        "p": _CHANCE,
    },
    augment.GaussianNoise: {"std": "Its deviation, after the image is normalised.", "p": _CHANCE},
    augment.GaussianBlur: {"sigma": "The least and the most of its deviation, in pixels.", "p": _CHANCE},
    augment.Gamma: {"range": "The least and the most of the power.", "p": _CHANCE},
    losses.CrossEntropy: {"": "PyTorch's `cross_entropy`."},
    losses.Bce: {
        "": "PyTorch's `binary_cross_entropy_with_logits`.",
        "pos_weight": "Scales the loss of positives: a number, one for each output, or `balanced`.",
    },
    losses.Focal: {
        "": "MONAI's `FocalLoss`: over a softmax for classes and masks, and else over sigmoids.",
        "gamma": "Higher gives less weight to what is nearly right already.",
        "alpha": "The weight of positives, or of all classes but the first. The others get 1 − alpha.",
    },
    losses.Dice: {
        "": "MONAI's `DiceLoss`, for each sample and class. `dice_ce` adds cross-entropy.",
        "background": "`false` leaves the first class out of Dice.",
    },
    losses.Distance: {"": "PyTorch's `mse_loss` or `l1_loss`, of standardised targets."},
    losses.Huber: {"": "PyTorch's `huber_loss`.", "delta": "Where it turns linear, in deviations of the targets."},
    train.Resolution: {
        "": "Progressive resizing.",
        "start": "The share of `data.image_size` to begin with.",
        "until": "The share of the run from which the size is whole.",
    },
    train.TrainSpec: {
        "": "Give `epochs`, `steps` or `time_budget`. With none, it is 10 epochs.",
        "epochs": "Passes over the training split, by default 10.",
        "steps": "Instead of `epochs`: the number of updates.",
        "time_budget": "Instead of `epochs`: a time such as `15m` or `1h30m`.",
        "batch_size": "The global batch, whatever the number of ranks.",
        "last_batch": (
            "`even` evens out an epoch's batches. `short` leaves a smaller last one, and is the default with "
            "`data.shuffle: false`."
        ),
        "accumulate": (
            "Run each batch in this many pieces, to save memory. BN normalises each piece separately, but its running "
            "statistics cover the whole batch."
        ),
        "recompute": (
            "Save memory by making some activations again in the backward pass, which changes no result. `auto` does "
            "so only if the job would not fit otherwise, and only as far as it must; `true` saves all that it can."
        ),
        "precision": (
            "`fp32`, or `bf16` with float32 master weights and sums. `auto` times both, or with `reproducible` follows "
            "`check`'s estimate."
        ),
        "optimizer": "A name, or {name, ...}. By default `sgd`, or `adamw` with `model.weights` or `model.file`.",
        "schedule": (
            "A name, or {name, ...}. By default `cosine` with a warm-up, but `constant` if `optimizer` gives both "
            "`name` and `lr`."
        ),
        "clip_norm": "The gradient's largest L2 norm, as in PyTorch's `clip_grad_norm_`.",
        "loss": "A name, or {name, ...}. The default depends on `data.task`.",
        "label_smoothing": "As in PyTorch's `cross_entropy`.",
        "class_weights": "Each class's weight in the loss, or `balanced`.",
        "output_weights": "Each model output's weight in the loss. By default only the first counts.",
        "ema": "The decay of a moving average of the weights, which is evaluated and saved.",
        "resolution": "`{start, until}` trains on smaller images first, which is faster.",
        "eval_every": "Evaluate every this many steps and at the end, instead of after each epoch.",
        "tta": "Average the predictions for an image and its mirror image.",
        "early_stopping": "`{patience: n}` stops after n evaluations without a better `checkpoint.best_by`.",
        "log_every": "Steps between `step` events.",
        "stats_every": "Steps between `layer_stats` events.",
        "reproducible": "Choose kernels by rule instead of timing, so that separate runs give the same bits.",
    },
    train.Sgd: {
        "": "PyTorch's `SGD`.",
        "lr": "The learning rate, which the schedule scales.",
        "momentum": "The share of the last update that is kept.",
        "nesterov": "Use Nesterov's momentum.",
        "weight_decay": "This much of each weight is added to its gradient.",
    },
    train.AdamW: {
        "": "PyTorch's `AdamW`.",
        "lr": "The learning rate, which the schedule scales.",
        "betas": "The decay of the means of the gradient and of its square.",
        "eps": "Added to the divisor.",
        "weight_decay": "Each weight shrinks by this times the rate.",
    },
    train.Adam: {
        "": "PyTorch's `Adam`.",
        "lr": "The learning rate, which the schedule scales.",
        "betas": "The decay of the means of the gradient and of its square.",
        "eps": "Added to the divisor.",
        "weight_decay": "This much of each weight is added to its gradient.",
    },
    train.Muon: {
        "": "PyTorch's `Muon` for the weights of hidden layers, each as a matrix of filters, and AdamW for the rest.",
        "lr": "The learning rate, which the schedule scales.",
        "momentum": "The share of the gradient's mean that is kept.",
        "nesterov": "Use Nesterov's momentum.",
        "weight_decay": "Each weight shrinks by this times its rate.",
        "ns_steps": "Newton–Schulz iterations, which make the update nearly orthogonal.",
        "adamw_share": "AdamW's rate, as a share of `lr`.",
        "betas": "AdamW's.",
        "eps": "AdamW's.",
    },
    train.Lars: {
        "": "LARS, for large batches: SGD with a rate for each tensor.",
        "lr": "The learning rate, which the schedule scales.",
        "momentum": "The share of the last update that is kept.",
        "weight_decay": "This much of each weight is added to its gradient.",
        "trust_coefficient": "The norm of a tensor's step beside that of its weights, at a rate of 1.",
        "adapt_vectors": _ADAPT_VECTORS,
    },
    train.Lamb: {
        "": "LAMB, for large batches: AdamW with a rate for each tensor.",
        "lr": "The norm of a tensor's step beside that of its weights. The schedule scales it.",
        "betas": "The decay of the means of the gradient and of its square.",
        "eps": "Added to the divisor.",
        "weight_decay": "This much of each weight is added to its update.",
        "adapt_vectors": _ADAPT_VECTORS,
    },
    train.ConstantRate: {"": "The optimizer's own rate.", "warmup_steps": _WARMUP},
    train.StepDecay: {"": "`StepLR`.", "warmup_steps": _WARMUP, "step_size": "Steps between drops.", "gamma": _DROP},
    train.MultiStep: {
        "": "`MultiStepLR`.",
        "warmup_steps": _WARMUP,
        "milestones": "The steps after which the rate drops.",
        "gamma": _DROP,
    },
    train.Poly: {"": "`PolynomialLR`.", "warmup_steps": _WARMUP, "power": "1 is a straight line.", "min_lr": _MIN_LR},
    train.Inv: {
        "": "Caffe's lr × (1 + gamma × steps done)^−power.",
        "warmup_steps": _WARMUP,
        "gamma": "Scales the steps done.",
        "power": "Higher falls faster.",
    },
    train.Cosine: {"": "`CosineAnnealingLR`.", "warmup_steps": _WARMUP, "min_lr": _MIN_LR},
    train.OneCycle: {"": "`OneCycleLR`.", "warmup_steps": "The length of the rise. `auto` is 30% of the run."},
    train.EarlyStopping: {
        "": "By `checkpoint.best_by`.",
        "patience": "Evaluations in a row without a new best.",
    },
    fleet.FleetSpec: {
        "": "The processes that train.",
        "launcher": "`mpirun`, `slurm`, `external` for a fleet that you start, or a name from the server's config.",
        "ranks": (
            "The number of processes, spread evenly over the hosts. `auto` is one for each NUMA node, L3 cache or "
            "cluster host, with at least 16 samples of a batch each."
        ),
        "threads": "Threads for each rank. `auto` uses all cores, so give a number to run jobs side by side.",
        "hosts": (
            "The number or names of the launcher's hosts to use. By default all, up to one a rank; in Slurm, as many "
            "as the ranks need."
        ),
        "min_ranks": "The fewest ranks with which to continue after losing hosts. By default all.",
        "time_limit": "Each Slurm job's limit, in minutes or `[DAYS-]HOURS:MM:SS`. By default the launcher's.",
        "max_restarts": "Restarts allowed after crashes, counted from the submission or last resume.",
        "priority": "Higher priorities leave the queue first.",
    },
    comms.CommsSpec: {
        "": "The exchange of gradients.",
        "overlap": "Send while computing. `false` sends after the backward pass, for comparison.",
        "compression": "`bf16` halves the bytes between hosts, `int8` quarters them, and `powersgd` sends factors.",
        "powersgd_rank": "The rank of those factors, up to 64. Higher is closer to the gradient, and slower.",
        "local_steps": "Above 1, each rank trains by itself, and the weights are averaged after this many steps.",
        "warmup_steps": (
            "Steps of whole gradients before `local_steps` or `powersgd` begins. `auto` is half of the run for the "
            "first, and a tenth for the second."
        ),
        "shard_update": "Each rank updates only its share of the weights.",
        "check_every": (
            "Steps between checks that all ranks hold the same weights. One that differs is named, and the job "
            "restarts."
        ),
        "timeline_steps": "Record this many steps, up to 100, as `timeline.json` in the run folder, for Perfetto.",
    },
    safety.GuardSpec: {
        "": "Every value is checked for NaN and Inf.",
        "on_blowup": "`recover` skips the step, and then rolls back; `fail` ends the job at once.",
        "max_skips": "This many blow-ups in a row cause a rollback.",
        "max_rollbacks": "In the whole run. Needing one more fails the job.",
        "lr_factor": "Each rollback multiplies the learning rate by this, for the rest of the run.",
        "stall_seconds": "How long a rank may go without progress. It must be longer than one step.",
    },
    safety.CheckpointSpec: {
        "": "When to save, and what to keep.",
        "every_minutes": "Save this long after the last checkpoint.",
        "every_steps": "Also save at multiples of this step.",
        "every_epochs": (
            "Save at the end of every n-th epoch. `auto` is each epoch, unless epochs are so short that there would be "
            "less than a step for each MB of weights between two saves."
        ),
        "keep_last": "How many of the latest are kept. The best is kept too.",
        "keep_every": "Also keep that of every n-th epoch.",
        "best_by": (
            "`loss`, or a score of the task: by default `accuracy`, `map`, `r2` or `mean_iou`. With no evaluation, the "
            "best is the latest."
        ),
        "tie_break": "Of two equal scores, the one with the lower validation `loss` is the best, or the `earlier` one.",
    },
    Distribution: {
        "": "The values that one parameter of a sweep may take. Give one of these keys.",
        "uniform": "[low, high]: any number between them.",
        "log_uniform": "[low, high]: any number between them, with each order of magnitude equally likely.",
        "int": "[low, high]: any whole number from one to the other.",
        "choice": "A list, from which the sampler picks.",
        "grid": "A list, of which every value is tried.",
    },
    SweepSpec: {
        "": "A search over keys of this spec.",
        "parameters": (
            "For each spec key: `uniform`, `log_uniform` or `int` with [low, high], or `choice` or `grid` with a list."
        ),
        "trials": (
            "The settings to sample for each grid point. Grids alone need none. A sweep has at most 1,000 trials."
        ),
        "parallel": (
            "The trials that run at once, by default one for every four cores. Local trials share out the cores unless "
            "`fleet.threads` is set."
        ),
        "sampler": (
            "Optuna's `random`, or its `tpe`, which learns from earlier trials after the first ten. Both use `seed`."
        ),
        "stopping": "`asha` stops weak trials early, and is the default. With only grids, the default is `none`.",
        "metric": "The score, or `loss`, that ranks trials and their checkpoints. By default `checkpoint.best_by`.",
    },
}
