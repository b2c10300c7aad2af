"""The hook that tests and validates a detector under attack."""

from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from detattack.core.modules import frozen_copy
from detattack.detection.adapters.mmdet import checkpoints
from detattack.detection.adapters.mmdet.batches import network_of
from detattack.errors import InputError
from detattack.hooks.evaluation import Evaluation
from detattack.in_loop import LoopAttack
from detattack.options import Options, documented


@HOOKS.register_module()
class AttackHook(Hook):
    """Attack every batch of `Runner.test()` and `Runner.val()`, and score it with the config's own evaluator.

    The usual metrics are then those under attack, and `clean/` ones are added. During training it is the other
    way round: the usual metrics stay clean, so `save_best` keeps its meaning, and `adv/` ones are added.
    """

    # Before the hooks that record and log metrics. The model is copied on the first batch, after EMA's swap.
    priority = "HIGHEST"

    @documented("hook")
    def __init__(self, **options: Any) -> None:
        """The config and the runner decide how the model predicts, and where it runs."""
        self._attack = LoopAttack(Options.of("hook", options))
        self._training = self._trained = self._loaded = False
        self._misfit: InputError | None = None

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._loaded, self._misfit = True, None
        network = frozen_copy(network_of(runner), torch.device("cpu"))
        try:
            checkpoints.load_weights(network, checkpoint, "the checkpoint")
        except InputError as error:
            self._misfit = error  # usual when fine-tuning, and an error only if these weights are then attacked

    def before_train(self, runner: Runner) -> None:
        self._training = self._trained = True

    def after_train(self, runner: Runner) -> None:
        self._training = False

    def before_val_epoch(self, runner: Runner) -> None:
        self._begin(runner, runner.val_loop, "val_step")

    def before_test_epoch(self, runner: Runner) -> None:
        self._begin(runner, runner.test_loop, "test_step")

    def _begin(self, runner: Runner, loop: Any, step: str) -> None:
        if not self._trained and self._misfit:
            raise self._misfit
        if not self._trained and not self._loaded:
            runner.logger.warning("AttackHook: no checkpoint was loaded; the model's present weights are attacked")
        self._evaluation = Evaluation(runner, loop, step, self._attack, training=self._training)

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._evaluation.attack(data_batch)

    def after_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self._evaluation.record(outputs)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        assert metrics is not None
        self._evaluation.finish(metrics)
        del self._evaluation  # which holds a copy of the model

    before_test_iter, after_test_iter, after_test_epoch = before_val_iter, after_val_iter, after_val_epoch
