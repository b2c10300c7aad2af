"""What the tests of several model families share."""

import subprocess
import sys

import numpy as np
import torch

from detattack import Attacker
from detattack.core.modules import weights_digest
from detattack.core.pixels import resize, to_tensor
from detattack.data import demo

CPU = torch.device("cpu")
FRAMEWORKS = {"ultralytics", "mmdet", "mmengine", "mmcv", "transformers", "onnxruntime"}


def scene(size=(72, 100), seed=0):
    return resize(demo.scene(np.random.default_rng(seed))[0], size)


def assert_same_rows(ours, theirs, pixels=0.05, score=1e-4):
    """Each row has its like on the other side. Their order is free, since untrained scores are nearly tied."""
    assert len(ours) == len(theirs) > 0
    tolerance = np.full(ours.shape[1], pixels)
    tolerance[4:6] = score, 0
    alike = (np.abs(ours[:, None] - theirs) <= tolerance).all(2)
    assert alike.any(0).all() and alike.any(1).all()


def head_of(detector, picture):
    layout = detector.layout(picture.shape[:2])
    return detector.candidates(layout.place(to_tensor([picture])), layout)[0]


def assert_attacks_move_the_scores(detector, picture):
    """Each attack brings the candidates nearer to its own goal than noise of the same size does."""
    clean = Attacker(detector).detect([picture])[0]
    conf = float(clean.scores[min(4, len(clean) - 1)])
    rare = int(head_of(detector, picture).logits[0].mean(0).argmin())

    def attacked(attack, **options):
        steps = {} if attack == "noise" else {"steps": 3}
        return Attacker(detector, attack=attack, conf=conf, **steps, **options)([picture])[0]

    def logits(picture):
        return head_of(detector, picture).logits[0].detach()

    noisy = attacked("noise")
    for attack in ("vanishing", "tog-vanishing"):
        assert logits(attacked(attack)).sigmoid().mean() < min(logits(p).sigmoid().mean() for p in (picture, noisy))
    assert logits(attacked("fabrication")).amax(1).mean() > max(logits(p).amax(1).mean() for p in (picture, noisy))
    relabelled = attacked("mislabel", target=detector.names[rare])
    assert logits(relabelled)[:, rare].max() > max(logits(p)[:, rare].max() for p in (picture, noisy))
    for attack in ("untargeted", "tog-untargeted"):
        moved = [
            (logits(p).sort(0).values - logits(picture).sort(0).values).abs().mean() for p in (attacked(attack), noisy)
        ]
        assert moved[0] > moved[1], attack


def snapshot(model):
    flags = [(type(part), part.training) for part in model.modules()], [w.requires_grad for w in model.parameters()]
    return flags, weights_digest(model)


def frameworks_imported_by(script):
    script += "; import sys; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    return set(done.stdout.split()) & FRAMEWORKS
