"""What a model has made of an image: the features that its last layer reads, and where in the image it has looked."""

from dataclasses import replace

import numpy as np
from PIL import Image

from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Graph, Input, Linear, Weighted
from fusefleet.trainer.engine import Engine
from fusefleet.trainer.scoring.inference import ImagePrediction
from fusefleet.trainer.scoring.models import Models
from fusefleet.trainer.scoring.overlays import thumbnail

_SIDE = 256  # the minimum of a picture's longer side
_NUDGE = 0.02  # the finite-difference step, as a share of the map's mean absolute value
_HEAT = np.array([[30, 20, 140], [0, 170, 220], [255, 230, 0], [230, 20, 10]])


def feature_layer(graph: Graph) -> str:
    """The input of the last layer with weights."""
    return _last_weighted(graph).inputs[0]


def features(graph: Graph, prediction: ImagePrediction) -> np.ndarray:
    """The float32 features: flattened if the last layer is linear, or each channel's mean if it is a conv."""
    values = prediction.watched[feature_layer(graph)]
    planes = values.reshape(-1, values.shape[-1]).T
    return planes.flatten() if isinstance(_last_weighted(graph), Linear) else planes.mean(axis=1)


def _last_weighted(graph: Graph) -> Weighted:
    if not (layers := [node for node in graph.nodes if isinstance(node, Weighted)]):
        raise InputError("this model has no conv or linear layer, whose input would be its features")
    return layers[-1]


def map_layer(graph: Graph) -> str:
    """The last layer of 3×3 or more that no connection skips past; or if there is none, the largest such layer."""
    if len(graph.logits.shape) > 3:
        raise InputError("activation maps are drawn for 2-D images, and this model takes volumes")
    if graph.logits.shape[1:] != (1, 1):
        raise InputError("a mask shows for itself what the model sees; there is no activation map for it")
    needed, maps = {graph.logits.name}, []
    for node in reversed(graph.nodes):
        maps += [node] if needed == {node.name} and node is not graph.logits else []
        needed = (needed - {node.name}) | set(node.inputs)
    return max(maps, key=lambda node: min(*node.shape[1:], 3)).name


class Explainer:
    """Grad-CAM (Selvaraju et al. 2017). Where the head is a mean and a linear layer, that is the class activation map.

    A channel's weight is how much the logit changes as that whole channel is raised. The head alone is run for that,
    once for each channel, so no backward pass need be planned.
    """

    def __init__(self, models: Models) -> None:
        graph, self._models, self._layer = models.graph, models, map_layer(models.graph)
        first = [node.name for node in graph.nodes].index(self._layer)
        nodes = Input(name=self._layer, inputs=(), shape=graph[self._layer].shape), *graph.nodes[first + 1 :]
        rows = {name for node in nodes for name in node.rows}
        head = Graph(nodes, tuple(row for row in graph.parameters if row.name in rows), graph.outputs)
        self._engine = Engine(head, replace(models.settings, threads=1, cpus=(), reproducible=True))
        self._engine.load(models.first.model)
        self._engine.labels[:] = -1

    def heat(self, prediction: ImagePrediction) -> np.ndarray:
        """float32 [h, w] from 0 to 1, over the model's input."""
        engine, maps = self._engine, prediction.watched[self._layer].copy()
        (output, sign), channels = self._models.task.main_output(prediction.result), maps.shape[2]
        nudge, weights = _NUDGE * (float(np.abs(maps).mean()) or 1), np.empty(channels)
        engine.images[:] = maps
        before = engine.evaluate(1).logits[0, 0, 0, output].item()
        for first in range(0, channels, len(engine.images)):
            own = np.arange(first, min(first + len(engine.images), channels))
            engine.images[own - first, :, :, own] += nudge
            weights[own] = engine.evaluate(len(own)).logits[:, 0, 0, output] - before
            engine.images[own - first, :, :, own] = maps[:, :, own].transpose(2, 0, 1)
        heat = (maps * (sign * weights)).sum(axis=2)
        heat = np.maximum(heat, 0) if heat.max() > 0 else heat - heat.min()
        return (heat / (heat.max() or 1)).astype(np.float32)

    def picture(self, prediction: ImagePrediction) -> Image.Image:
        """The image as the model took it, with the map laid over it."""
        rule = self._models.first.preprocessing
        image = thumbnail(prediction.input * rule.std + rule.mean, 4 * _SIDE).convert("RGB")
        zoom = max(_SIDE / max(image.size), 1)
        size = round(image.width * zoom), round(image.height * zoom)
        heat = np.asarray(Image.fromarray(self.heat(prediction)).resize(size, Image.Resampling.BICUBIC))
        colours = np.stack([np.interp(heat, np.linspace(0, 1, len(_HEAT)), own) for own in _HEAT.T], axis=2)
        return Image.blend(
            image.resize(size, Image.Resampling.BILINEAR), Image.fromarray(colours.astype(np.uint8)), 0.45
        )

    def close(self) -> None:
        self._engine.close()
