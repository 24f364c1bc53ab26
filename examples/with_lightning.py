"""LHOpt in Lightning."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from lhopt_env.integrations.lightning import use_lhopt


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.network(x), x[:, :1].sin() + x[:, 1:2])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return use_lhopt(self)


torch.manual_seed(0)
trainer = lightning.Trainer(max_epochs=4)
trainer.fit(Regression(), DataLoader(torch.randn(1024, 8), batch_size=32, shuffle=True))
print(trainer.optimizers[0].history[-1]["loss"])
