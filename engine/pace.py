"""How fast a device does each kind of work: from its data sheet, or timed."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..general_util.config import Config
from ..general_util.hardware import Gpu
from ..models.footprint import Footprint
from ..models.gradients import WeightGradients, redirect_gradients
from ..models.loss import HeadLoss, Targets
from ..models.partition import Costs
from ..models.source import ModelSource
from ..models.specs import ModelLayers
from .optimizer import build_optimizer
from .precision import Arithmetic
from .workload import Workload

# Shares of the data sheet's rates that large products, flash attention and element-wise kernels reach.
PRODUCTS, ATTENTION, MEMORY = 0.65, 0.33, 0.8
LAUNCHES = 1.2e-3  # seconds in which the host queues a block's passes, which a GPU cannot beat
OFFLOADED_UPDATE = 1.7e-9  # seconds a parameter: both ways over PCIe, and Adam on some cores


@dataclass(frozen=True)
class Pace:
    """Seconds for each operation that `Costs` counts, and for each parameter's update."""

    block: float
    head: float
    update: float


TYPICAL_CPU = Pace(1e-11, 1e-11, 2e-9)  # choosing a layout needs only the ratios


def costs_of(source: ModelSource, workload: Workload, rows: float) -> Costs:
    return Costs.of(source, rows * workload.tokens, rows * workload.supervised, rows * workload.squared_lengths, False)


def published_pace(gpu: Gpu, config: Config, source: ModelSource, arithmetic: Arithmetic, workload: Workload) -> Pace:
    model, rows = Footprint.of(source), config.per_gpu_train_batch_size
    costs, size = costs_of(source, workload, rows), arithmetic.dtype.itemsize
    rate, bandwidth = gpu.peak_tflops(arithmetic.precision, config.tf32) * 1e12, MEMORY * gpu.bandwidth_gb * 1e9
    block = costs.block / rate * (costs.matrix_share / PRODUCTS + (1 - costs.matrix_share) / ATTENTION)
    block += (rows * workload.tokens * model.traffic * size + 8 * model.trained[1]) / bandwidth
    # The loss passes over the fp32 logits ten times, and the head's gradient is added to.
    head = (
        costs.head / rate / PRODUCTS
        + model.vocabulary * (40 * rows * workload.supervised + 8 * model.width * model.head_trains) / bandwidth
    )
    update = OFFLOADED_UPDATE if config.offload_optimizer else 60 / bandwidth
    return Pace(max(block, LAUNCHES) / costs.block, head / costs.head, update)


def measured_pace(
    config: Config, source: ModelSource, arithmetic: Arithmetic, workload: Workload, device: torch.device
) -> Pace:
    """Runs a block, the head and the optimiser as training does, on random weights and a typical micro-batch."""
    number = max(range(1, source.layer_count - 1), key=lambda layer: len(source.trained_shapes(layer)))
    shapes = {
        name: shape
        for layer in (0, number, source.layer_count - 1)
        for name, shape in (source.shapes(layer) | source.trained_shapes(layer)).items()
    }

    def read(name: str) -> torch.Tensor:
        return torch.empty(shapes[name], dtype=arithmetic.dtype, device=device).uniform_(-0.03, 0.03)

    layers = ModelLayers(
        source, config.model_copy(update={"get_layers": None}), arithmetic.kernel, device, read, (), True
    )
    block, head = layers.specs[number].build(), layers.specs[-1].build()
    sums = {
        parameter: torch.zeros_like(parameter, dtype=torch.float32)
        for parameter in layers.parameters.values()
        if parameter.requires_grad
    }
    gradients = WeightGradients(sums, sums.__getitem__)
    for layer in (block, head):
        layers.fuse(layer)
    redirect_gradients(block, gradients, may_wait=False)

    rows = config.per_gpu_train_batch_size
    tokens, targets = round(rows * workload.tokens), max(1, round(rows * workload.supervised))
    positions = torch.arange(tokens, device=device) % round(workload.squared_lengths / workload.tokens)
    hidden = torch.randn(tokens, layers.width, dtype=arithmetic.dtype, device=device, requires_grad=True)
    labels = Targets(torch.arange(targets, device=device), torch.zeros(targets, dtype=torch.int64, device=device))
    masters = [torch.nn.Parameter(parameter.detach().float()) for parameter in sums]
    for master, total in zip(masters, sums.values(), strict=True):
        master.grad = total
    optimizer = build_optimizer(config, [{"params": masters}])

    def update() -> None:
        for total in sums.values():
            total.mul_(1 / (1 + total.norm()))  # as clipping does
        optimizer.step()

    costs = costs_of(source, workload, rows)
    with gradients.collecting():
        return Pace(
            _seconds(lambda: block((hidden, positions))[0].backward(hidden.detach()), device) / costs.block,
            _seconds(lambda: HeadLoss().on(head((hidden, positions)), labels, gradients).backward(), device)
            / costs.head,
            _seconds(update, device) / sum(map(torch.numel, masters)),
        )


def _seconds(work: Callable[[], None], device: torch.device) -> float:
    """The mean over two seconds or so, after one call to warm up."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    work()
    start, calls = now(), 0
    while not calls or (now() - start < 2 and calls < 20):
        work()
        calls += 1
    return (now() - start) / calls
