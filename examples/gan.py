"""Two optimisers on one job: a small GAN. An actor and a critic are set up in the same way."""

import torch
from torch import nn
from torch.nn.functional import softplus

from lhopt_env import LHOpt

STEPS, BATCH = 400, 128
torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
# Each network has its own LHOpt, whose budget counts its own calls of step.
# The policy was not trained on games. As with Adam, a low momentum keeps the two from overshooting.
generator_optimizer, critic_optimizer = (LHOpt(net, STEPS, betas=(0.3, 0.99)) for net in (generator, critic))

for _ in range(STEPS):
    real = (torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(BATCH, 2)).requires_grad_()
    fake = generator(torch.randn(BATCH, 4))

    critic_optimizer.zero_grad()
    scores = critic(real)
    # The R1 penalty (Mescheder et al. 2018) keeps the two from circling each other.
    (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
    (softplus(-scores) + softplus(critic(fake.detach())) + slope.square().sum(1, keepdim=True)).mean().backward()
    critic_optimizer.step()

    generator_optimizer.zero_grad()
    softplus(-critic(fake)).mean().backward()
    generator_optimizer.step()

samples = generator(torch.randn(4096, 4)).detach()
print(f"mean {samples.mean(0).tolist()}, standard deviation {samples.std(0).tolist()}")
