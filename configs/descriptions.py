"""The help that an editor shows for a spec. The key "" describes a section itself; subclasses inherit their keys."""

from fusefleet.configs import ops
from fusefleet.configs.sections import augment, comms, data, fleet, losses, model, reading, safety, train
from fusefleet.configs.spec import JobSpec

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
        "arch": "A built-in model. Its input channels and its classes come from the data.",
        "levels": "Of `unet2d`, `unet3d` and `resnet3d`: a list of `{filters, kernel, stride}`. By default planned.",
        "layers": "A network of your own, in order.",
        "file": "A PyTorch model of your own, with its weights, as `fusefleet convert` wrote it.",
        "weights": "Weights to start from: a safetensors file, a checkpoint, `hf:OWNER/NAME` or `job:ID/best`.",
        "init": "How weights are drawn for each layer with no `init` of its own. By default, as in torchvision.",
        "zero_gamma": "Start the gamma of each residual branch's last BN at 0.",
        "freeze": "Names or shell patterns of layers that get no update; their BN uses its running statistics.",
        "multipliers": "A list of `{layers, lr_mult, decay_mult}`, which scale the rate and the weight decay.",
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
        "sync": (
            "`true` normalises with the global batch's statistics, and `false` with each rank's own. `auto` is `true` "
            "when a full batch gives a rank fewer than 16 samples."
        ),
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
        "path": "A folder of images, a table, an HDF5 or NPZ file, a folder of IDX files, or an upload's name.",
        "builtin": "In place of `path`: `fashion-mnist-sample`, `fashion-mnist` or `synthetic`.",
        "samples": "How many `builtin: synthetic` makes. By default 1024.",
        "task": "`classification`, the default; or `multilabel`, `regression` (amounts) or `segmentation` (masks).",
        "images": "The folder that a table's names refer to. Otherwise a folder or a pattern, such as `scans/*.tif`.",
        "masks": "With `images`: a folder, or a pattern such as `truth/*_mask.png`. What `*` matches pairs them.",
        "layout": "Where each split lies. By default it is found; `literal` takes only the plain names.",
        "columns": "Which columns of a table hold what. By default they are found.",
        "mask_values": "A class or `ignore` for each value or `#rrggbb` in the masks, or `numbers`. By default found.",
        "mask_format": "How the masks store their values. By default it is found.",
        "ignore_label": "In masks of class numbers, the value that counts in no loss and no metric.",
        "image_size": (
            "The model's input: a number, or [height, width]. By default, the arrays' own or the model's. For volumes, "
            "the patch: [depth, height, width], by default planned."
        ),
        "volumes": "Whether the samples are 3-D. By default it is found.",
        "spacing": "[depth, height, width] in mm, to which scans are resampled. By default it is planned.",
        "normalise": "For volumes: `dataset`, `zscore` (each scan) or `ct`, or one a channel. By default planned.",
        "foreground_share": "Of the patches, those centred on a label. By default 0.33 for volumes, and else 0.",
        "fill_nan": "The number that takes the place of NaN and Inf in volumes. By default they are refused.",
        "resize": "`whole` stretches an image to the size, and `crop` takes its middle. By default, the weights' rule.",
        "channels": "Image files are converted between 1 and 3. By default their own, and 3 if any is in colour.",
        "channels_first": "Whether arrays are N×C×H×W. By default it follows from their shape.",
        "pages": "A file's pages are its `channels` or its `depth`, or only the `first` counts. `auto` goes by tags.",
        "transparency": "Lay images on `white` or `black`, `drop` alpha, or keep it as a `channel`. `auto` chooses.",
        "pixel_type": "The type that the images are read as. By default their own.",
        "pixel_range": "[black, white] in the images' values. By default found; `type` is the type's whole range.",
        "classes": "Their number, or their names in order; also of labels and targets. By default, from the data.",
        "val_fraction": "Held out where the data has no validation split. 0 means no evaluation.",
        "split": "How samples are chosen for `val_fraction`.",
        "shuffle": "Take a new order each epoch.",
        "sampling": "`balanced` draws rare classes, labels or amounts as often as common ones.",
        "augment": "Augmentations, each a name or {name, ...}.",
        "mean": "One number, or one for each channel. By default the starting weights', else the training split's.",
        "std": "One number, or one for each channel. By default the starting weights', else the training split's.",
        "found": "Written by fusefleet: a checksum of each value that it found. A new job finds those again.",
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
        "seed": "Another seed holds out other samples.",
        "by": "`content` is stable as the data grows. `position` holds out the exact share, and is not.",
        "group_by": "Keeps each patient or site on one side: a column, `folder`, or {pattern: REGEX} on the name.",
        "folds": "In place of `val_fraction`: deal the samples into this many folds, each class evenly.",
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
        "epochs": "Passes over the training split. By default 10.",
        "steps": "Updates, in place of `epochs`.",
        "time_budget": "In place of `epochs`: a time such as `15m` or `1h30m`, to which the schedule is fitted.",
        "batch_size": "The global batch, whatever the number of ranks.",
        "last_batch": (
            "Where `batch_size` does not divide the samples, `even` makes an epoch's batches equal to within one "
            "sample, and `short` ends it with a batch of what is left. With `data.shuffle: false`, by default `short`."
        ),
        "accumulate": (
            "Run each batch in this many pieces, to save memory, and make one update. BN normalises one piece at a "
            "time, and its running statistics take the whole batch."
        ),
        "precision": (
            "`fp32`, or `bf16` for activations and weights, with float32 master weights and sums. `auto` times both; "
            "with `reproducible`, it takes bf16 where `check` estimates a gain."
        ),
        "optimizer": "A name, or {name, ...}. By default `sgd`, or `adamw` with `model.weights` or `model.file`.",
        "schedule": (
            "A name, or {name, ...}. By default `cosine` with a warm-up. An `optimizer` that gives both its `name` and "
            "its `lr` runs at a `constant` rate, as in PyTorch."
        ),
        "clip_norm": "Scale the whole gradient down to this L2 norm, as PyTorch's `clip_grad_norm_` does.",
        "loss": "A name, or {name, ...}. By default `cross_entropy`; `bce` for multilabel, and `mse` for regression.",
        "label_smoothing": "As in PyTorch's `cross_entropy`.",
        "class_weights": "A number for each class, as `weight` in PyTorch's losses; or `balanced`, to even them out.",
        "output_weights": "The weight in the loss of each output of a `model.file`. By default, the first alone.",
        "ema": "Evaluate and save a moving average of the weights, which keeps this share at each step.",
        "resolution": "`{start, until}` trains on smaller images first, which is faster.",
        "eval_every": "Steps between evaluations, in place of one after each epoch.",
        "tta": "Average the predictions for an image and its mirror image, in evaluations and in `predict`.",
        "early_stopping": "`{patience: n}` stops after n evaluations in a row with no better `checkpoint.best_by`.",
        "log_every": "Steps between `step` events.",
        "stats_every": "Steps between events with the statistics of each layer's outputs, weights and gradients.",
        "reproducible": "Choose kernels by fixed rule and not by timing, so that separate runs give the same bits.",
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
            "`auto` is one for each NUMA node or L3 cache, or on a cluster for each host, but never leaves a rank "
            "fewer than 16 samples of a batch. A number is spread evenly over the hosts."
        ),
        "threads": (
            "For each rank. `auto` shares out all of a host's cores, so give numbers to run jobs side by side."
        ),
        "hosts": (
            "How many of the launcher's hosts, or their names. By default all, but no more than there are ranks; in "
            "Slurm, what the ranks need."
        ),
        "min_ranks": "The fewest with which to go on when hosts are lost. By default, all.",
        "time_limit": "Of each Slurm job: minutes, or `[DAYS-]HOURS:MM:SS`. By default, the launcher's.",
        "max_restarts": "After crashes, since the job was submitted or last resumed.",
        "priority": "The highest leaves the queue first.",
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
}
