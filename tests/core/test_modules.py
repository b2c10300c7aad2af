import os
import zipfile

import pytest
import torch
from torch import nn

from detattack import InputError
from detattack.core import pickles
from detattack.core.modules import borrowed, frozen_copy
from detattack.core.preparation import prepare

X = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, taps_the_convolution):
        super().__init__()
        self.conv, self.norm, self.taps = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), taps_the_convolution
        self.norm.running_mean += 2

    def forward(self, x):
        x = self.conv(x)
        return self.norm(x) + self.taps * x


@pytest.mark.parametrize("taps", [False, True])
def test_batchnorm_is_folded_only_where_that_changes_nothing(taps):
    model = Block(taps).eval()
    fast = prepare(frozen_copy(model, torch.device("cpu")), lambda network, images: network(images), X).model
    assert isinstance(fast.norm, nn.BatchNorm2d) == taps
    assert torch.allclose(fast(X), model(X), atol=1e-5)


def test_a_borrowed_model_comes_back_after_an_exception():
    model = Block(False)
    model.conv.eval().bias.requires_grad = False
    with pytest.raises(KeyError), borrowed(model):
        assert not model.norm.training
        assert not model.conv.weight.requires_grad
        raise KeyError
    assert [module.training for module in model.modules()] == [True, False, True]
    assert [weight.requires_grad for weight in model.parameters()] == [True, False, True, True]


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_runs_no_code(tmp_path, zipped):
    torch.save(
        {"x": X, "call": MakesFolder(tmp_path / "ran")}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped
    )
    content = pickles.load(tmp_path / "a.pt")
    assert torch.equal(content["x"], X)
    assert content["call"].origin.endswith(".mkdir")
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_torchscript_and_damaged_files_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "script.pt", "w") as archive:  # as the releases of torch with TorchScript wrote it
        for member in ("data.pkl", "constants.pkl", "code/__torch__.py"):
            archive.writestr(f"script/{member}", "")
    torch.save(X, tmp_path / "cut.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "cut.pt").read_bytes()[:300])
    for name, cause in (("script.pt", "TorchScript"), ("cut.pt", "not a readable"), ("none.pt", "no such file")):
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            pickles.load(tmp_path / name)


class ReadsRawMemory(nn.Conv2d):
    """Like mmcv's compiled ops, it takes its weight for contiguous: in `forward`, or only going backward."""

    def __init__(self, fault):
        super().__init__(3, 4, 3)
        self.fault = fault

    def forward(self, x):
        if self.fault == "crash":
            return nn.functional.conv2d(x, self.weight.view(4, -1).view(4, 3, 3, 3))
        right, raw = (
            nn.functional.conv2d(x, w) for w in (self.weight, self.weight.as_strided((4, 3, 3, 3), (27, 9, 3, 1)))
        )
        return raw if self.fault == "forward" else right.detach() + raw - raw.detach()


@pytest.mark.parametrize("fault", ["forward", "backward", "crash"])
def test_a_copy_that_differs_from_the_users_model_is_not_used(fault):
    model = nn.Sequential(ReadsRawMemory(fault), nn.BatchNorm2d(4)).eval()
    copies = prepare(frozen_copy(model, torch.device("cpu")), lambda network, images: network(images), X, "bfloat16")
    assert copies.memory_format == torch.contiguous_format
    leaf = X.clone().requires_grad_()
    ours, theirs = (torch.autograd.grad(each(leaf).float().square().sum(), leaf)[0] for each in (copies.fast, model))
    assert torch.allclose(copies.model(X), model(X), atol=1e-5)
    assert torch.allclose(ours, theirs, atol=0.05)


def test_the_gradient_through_batchnorm_is_right_for_one_image_that_becomes_tokens():
    generator = torch.Generator().manual_seed(0)
    image, weights = (
        torch.rand(1, 8, 4, 4, generator=generator).requires_grad_(),
        torch.rand(1, 20, 8, generator=generator),
    )
    tokens = frozen_copy(nn.BatchNorm2d(8), torch.device("cpu"))(image).flatten(2).transpose(1, 2)
    (gradient,) = torch.autograd.grad((torch.cat([tokens, torch.zeros(1, 4, 8)], 1) * weights).sum(), image)
    assert torch.allclose(gradient.flatten(2).transpose(1, 2), weights[:, :16], atol=1e-4)
