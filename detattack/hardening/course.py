"""What every trainer is given: the examples, the optimiser with its schedule, and the work between epochs."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from detattack.errors import InputError, first_line
from detattack.hardening.checking import Check
from detattack.hardening.examples import Example, Examples
from detattack.hardening.images import Images
from detattack.hardening.optimiser import optimiser_for, set_rate
from detattack.runs.folder import RunFolder
from detattack.runs.ranks import Ranks
from detattack.settings import HardeningSettings

Weights = Mapping[str, Tensor]
type Serialiser = Callable[[Weights, dict[str, Any]], bytes]
"""Returns the original's checkpoint with other weights, and with a record of how they were made."""

_STATE = "state/training.pt"
_FEWEST_STEPS, _SMALLEST_BATCH, _LARGEST_BATCH = 400, 2, 16
"""A batch grows with the data, but only while an epoch keeps this many steps: few images need every step they give."""


def attack_options(settings: HardeningSettings) -> dict[str, Any]:
    """The attack of some `settings`, as the trainer class and the hook take it."""
    return {name: getattr(settings, name) for name in ("ratio", "attack", "eps", "steps", "seed")}


class Course:
    """One hardening, from its first epoch or from the last one that its folder holds.

    Args:
        settings: of the hardening.
        images: the model and its images.
        folder: where finished epochs are kept.
        ranks: the processes that train together.
        serialise: writes the model's kind of checkpoint.

    Attributes:
        device: where this rank trains.
        batch: the images in each of this rank's steps.
        attack_options: for the trainer class or the hook.
        record: the settings as plain values, which go into the report and the checkpoint.
        history: the figures of the original, as epoch 0, and of each finished epoch.
        done: the number of finished epochs.
    """

    def __init__(
        self, settings: HardeningSettings, images: Images, folder: RunFolder, ranks: Ranks, serialise: Serialiser
    ) -> None:
        self.settings, self.ranks, self._folder, self._serialise = settings, ranks, folder, serialise
        self.detector, self.device = images.detector, images.training.device
        self._examples, self.check = (
            Examples(images.training.data, images.objects, self.detector, settings.seed),
            Check(settings, images),
        )
        usual = min(max(len(self._examples) // _FEWEST_STEPS, _SMALLEST_BATCH), _LARGEST_BATCH)
        self.batch = max((settings.batch or usual) // ranks.count, 1)
        self.steps_per_epoch = math.ceil(math.ceil(len(self._examples) / ranks.count) / self.batch)
        self.attack_options = attack_options(settings)
        self.record = {
            "model": images.training.names[0],
            **self.attack_options,
            **{name: getattr(settings, name) for name in ("epochs", "lr", "distil")},
            "imgsz": self.detector.settings.get("imgsz"),
            "batch": self.batch * ranks.count,
            "images": self._examples.images,
        }
        self._hidden = settings.quiet or ranks.rank > 0
        self._bar: tqdm | None = None
        self.reload()

    def reload(self) -> None:
        """Take up the epochs that the folder holds."""
        self._stored = _read_state(self._folder.root / _STATE)
        self.history: list[dict[str, Any]] = self._stored.get("history", [])
        self.done = max(len(self.history) - 1, 0)

    @property
    def step(self) -> int:
        """How many steps the finished epochs took."""
        return self.done * self.steps_per_epoch

    @property
    def best_epoch(self) -> int:
        """The finished epoch with the highest mean of clean and attacked AP50. Of equals, it is the latest."""
        return max(reversed(self.history[1:]), key=lambda row: row["clean_ap50"] + row["attacked_ap50"])["epoch"]

    def checkpoint(self, epoch: int) -> Path:
        """Where an `epoch`'s checkpoint is while it is the best."""
        return self._folder.state / f"epoch-{epoch}{Path(self.settings.model.source).suffix}"

    def loader(self, collate: Callable[[Sequence[Example]], object]) -> DataLoader:
        """This rank's examples, in the batches that `collate` makes. Its sampler must be told each epoch."""
        return self._examples.loader(self.batch, self.ranks, collate)

    def begin(self, network: nn.Module) -> torch.optim.Optimizer:
        """Give a `network` the last finished epoch's weights, and return its optimiser, which sets its own rate."""
        self._network, self._optimiser = network, optimiser_for(network)
        if self._stored:
            network.load_state_dict(self._stored["weights"])
            self._optimiser.load_state_dict(self._stored["optimiser"])
        elif self.ranks.rank == 0:
            self.history.append({"epoch": 0, **self.check(Path(self.settings.model.source))})
        self._stored, total = {}, self.settings.epochs * self.steps_per_epoch
        bar = self._bar = tqdm(total=total, initial=self.step, desc="harden", unit="step", disable=self._hidden)
        for row in self.history:
            self._show(row)
        steps = iter(range(self.step, total))

        def before_step(optimiser: torch.optim.Optimizer, *arguments: Any) -> None:
            step = next(steps)
            set_rate(optimiser, self.settings.lr, step, step / total)
            bar.update()

        self._optimiser.register_step_pre_hook(before_step)
        return self._optimiser

    def in_parallel(self, network: nn.Module, wrapper: Callable[..., nn.Module]) -> nn.Module:
        """A `network` as this rank runs it. With other ranks, that is in `wrapper`, a DistributedDataParallel."""
        if self.ranks.count == 1:
            return network
        cards = [self.device.index] if self.device.type == "cuda" else None
        return wrapper(module=network, device_ids=cards, find_unused_parameters=True)

    def end_epoch(self) -> None:
        """Score the network and store it. The state is written last, so a kill at any point loses one epoch at most."""
        self.done, weights = self.done + 1, self._network.state_dict()
        weights.update({name: value.cpu().contiguous() for name, value in weights.items()})  # it keeps its `_metadata`
        if not all(value.isfinite().all() for value in weights.values()):
            raise InputError(f"the training diverged in epoch {self.done}; lower --lr, and choose a new --out")
        if self.ranks.rank > 0:
            return
        checkpoint = self.checkpoint(self.done)
        self._folder.write(checkpoint, self._serialise(weights, self.record | {"epoch": self.done}))
        self.history.append({"epoch": self.done, **self.check(checkpoint)})
        state: dict[str, Any] = {"history": self.history}
        if self.done < self.settings.epochs:
            state |= {"weights": weights, "optimiser": self._optimiser.state_dict()}
        torch.save(state, content := io.BytesIO())
        self._folder.write(_STATE, content.getvalue())
        for beaten in set(range(1, self.done + 1)) - {self.best_epoch}:
            self.checkpoint(beaten).unlink(missing_ok=True)
        self._show(self.history[-1])

    def close(self) -> None:
        """Take the progress bar down."""
        if self._bar is not None:
            self._bar.close()

    def _show(self, row: dict[str, Any]) -> None:
        if not self._hidden:
            title = f"epoch {row['epoch']} of {self.settings.epochs}" if row["epoch"] else "original"
            tqdm.write(f"{title}: AP50 {row['clean_ap50']:.3f} clean, {row['attacked_ap50']:.3f} attacked")


def _read_state(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise anything
        raise InputError(f"{path}: is damaged ({first_line(error)}); remove it to train from the start") from error
