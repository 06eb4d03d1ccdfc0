"""Classifiers that nothing in `auto` was tuned on, written as users write theirs. Replace them once that changes."""

import torch
from torch import nn
from torch.nn import functional as F


class GeluBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.second = nn.Conv1d(inputs, outputs, 9, padding=4), nn.Conv1d(outputs, outputs, 3, padding=1)
        self.norm, self.projection = nn.BatchNorm1d(outputs), nn.Conv1d(inputs, outputs, 1)

    def forward(self, x):
        return F.avg_pool1d(F.gelu(self.projection(x) + self.second(F.gelu(self.norm(self.first(x))))), 2)


class GeluResidual(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stem = nn.Conv1d(1, 12, 40, 16, 12)
        self.blocks = nn.ModuleList([GeluBlock(12, 16), GeluBlock(16, 24), GeluBlock(24, 32)])
        self.head = nn.Linear(32, classes)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(dim=-1))


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv1d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm1d(outputs)
        self.conv2, self.bn2 = nn.Conv1d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm1d(outputs)
        self.downsample = nn.Sequential(nn.Conv1d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm1d(outputs))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        output = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        output += self.downsample(x)
        return self.relu(output)


def build_resnet(classes):
    stem = nn.Conv1d(1, 16, 21, 6, 10, bias=False), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.MaxPool1d(3, 2, 1)
    blocks = BasicBlock(16, 24), BasicBlock(24, 32), BasicBlock(32, 48)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(48, classes))


class ConvolutionalGru(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv1d(1, 16, 56, 14, 21), nn.BatchNorm1d(16), nn.ReLU(), nn.MaxPool1d(2)),
            *(nn.Conv1d(16, 32, 3), nn.BatchNorm1d(32), nn.ReLU(), nn.MaxPool1d(2)),
        )
        self.gru, self.head = nn.GRU(32, 40, batch_first=True), nn.Linear(40, classes)

    def forward(self, x):
        return self.head(self.gru(self.features(x).transpose(1, 2))[1].squeeze(0))


class BidirectionalLstm(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embedding, self.norm = nn.Conv1d(1, 24, 80, 40), nn.BatchNorm1d(24)
        self.lstm, self.head = nn.LSTM(24, 20, batch_first=True, bidirectional=True), nn.Linear(40, classes)

    def forward(self, x):
        sequence, _ = self.lstm(F.silu(self.norm(self.embedding(x))).permute(0, 2, 1))
        return self.head(sequence.mean(dim=1))


class LogSpectrogram(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.register_buffer("window", torch.hann_window(96))
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 10, 3, padding=1), nn.BatchNorm2d(10), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(10, 20, 3, padding=1), nn.BatchNorm2d(20), nn.ReLU(), nn.AdaptiveAvgPool2d((6, 1))),
        )
        self.head = nn.Linear(120, classes)

    def forward(self, x):
        magnitude = torch.stft(x.squeeze(1), 96, 72, window=self.window, return_complex=True).abs()
        return self.head(torch.flatten(self.features(torch.log(magnitude + 0.5).unsqueeze(1)), 1))


class ConvolutionalTransformer(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.tokenizer = nn.Sequential(nn.Conv1d(1, 24, 48, 16, 16), nn.BatchNorm1d(24), nn.ReLU(), nn.MaxPool1d(4))
        self.encoder = nn.TransformerEncoderLayer(24, 3, 48, dropout=0.1, batch_first=True, norm_first=True)
        self.head = nn.Linear(24, classes)

    def forward(self, x):
        return self.head(self.encoder(self.tokenizer(x).transpose(1, 2)).mean(1))


HELD_OUT_NETWORKS = {
    "gelu-blocks": (GeluResidual, 10),
    "resnet": (build_resnet, 7),
    "conv-gru": (ConvolutionalGru, 10),
    "bidirectional-lstm": (BidirectionalLstm, 7),
    "log-spectrogram": (LogSpectrogram, 10),
    "conv-transformer": (ConvolutionalTransformer, 4),
}
"""Each has its number of classes."""
