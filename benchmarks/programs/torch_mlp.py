"""Trains a small float32 network to imitate a linear classifier."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(12_800, 784)
y = (x @ torch.randn(784, 10)).argmax(1)
model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(25):
    for inputs, labels in zip(x.split(128), y.split(128), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
print(nn.functional.cross_entropy(model(x), y).item())
