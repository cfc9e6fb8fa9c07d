"""The PyTorch twin of samples/wgan_gp/wgan.h."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

BATCH_SIZE = 64
NOISE_SIZE = 128
CRITIC_STEPS = 5
PENALTY_WEIGHT = 10


class Generator(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.fc = nn.Linear(NOISE_SIZE, 128 * 7 * 7)
        self.bn1 = nn.BatchNorm2d(128)
        self.up1 = nn.ConvTranspose2d(128, 64, 4, stride=2, padding=1)
        self.bn2 = nn.BatchNorm2d(64)
        self.up2 = nn.ConvTranspose2d(64, 1, 4, stride=2, padding=1)

    def forward(self, noise: Tensor) -> Tensor:
        x = self.bn1(self.fc(noise).view(-1, 128, 7, 7)).relu()
        x = self.bn2(self.up1(x)).relu()
        return self.up2(x).tanh()


class Critic(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 64, 4, stride=2, padding=1)
        self.conv2 = nn.Conv2d(64, 128, 4, stride=2, padding=1)
        self.norm = nn.GroupNorm(1, 128)
        self.fc = nn.Linear(128 * 7 * 7, 1)

    def forward(self, images: Tensor) -> Tensor:
        x = leaky_relu(self.conv1(images), 0.2)
        x = leaky_relu(self.norm(self.conv2(x)), 0.2)
        return self.fc(x.flatten(1)).float()


def minimise(loss: Tensor, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=list(model.parameters()))
    optimizer.step()


class Trainer:
    def __init__(self, images: Tensor, bf16: bool) -> None:
        """`images` is uint8 [N, 28, 28]. Training runs on its device."""
        self.images = images.unsqueeze(1)
        self.device = images.device
        self.autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=bf16)
        self.generator = Generator().to(self.device)
        self.critic = Critic().to(self.device)
        self.generator_optimizer, self.critic_optimizer = (
            torch.optim.Adam(model.parameters(), lr=1e-3, betas=(0.0, 0.9), fused=True)
            for model in (self.generator, self.critic)
        )

    def iterate(self) -> None:
        for _ in range(CRITIC_STEPS):
            minimise(self.critic_loss(), self.critic, self.critic_optimizer)
        with self.autocast:
            loss = -self.critic(self.generator(self.noise())).mean()
        minimise(loss, self.generator, self.generator_optimizer)

    def noise(self) -> Tensor:
        return torch.randn(BATCH_SIZE, NOISE_SIZE, device=self.device)

    def critic_loss(self) -> Tensor:
        picks = torch.randint(len(self.images), (BATCH_SIZE,), device=self.device)
        real = self.images.index_select(0, picks).float() / 127.5 - 1
        with self.autocast:
            with torch.no_grad():
                fake = self.generator(self.noise()).float()
            mixed = real.lerp(fake, torch.rand(BATCH_SIZE, 1, 1, 1, device=self.device)).requires_grad_()
            score = self.critic(mixed).sum()
            distance = self.critic(fake).mean() - self.critic(real).mean()
        (slope,) = torch.autograd.grad(score, mixed, create_graph=True)
        return distance + PENALTY_WEIGHT * (slope.flatten(1).norm(2, 1) - 1).square().mean()
