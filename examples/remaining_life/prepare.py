"""Write femto.npz and train weights.safetensors, which audit.toml reads: python prepare.py [snapshots.npz]

The input holds snapshots of the 17 bearings that FEMTO-ST ran to failure (Nectoux et al., 2012): x, bearing and
remaining_fraction. By default it is femto/snapshots.npz in $SHAKETABLE_DATA, or in the directory data there.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from life_model import LifeModel
from safetensors.torch import save_file

TRAINING_BEARINGS = [f"Bearing{condition}_{number}" for condition in (1, 2, 3) for number in (1, 2)]
"""The first two of each operating condition. The other eleven are tested."""

data_directory = Path(os.environ.get("SHAKETABLE_DATA", ""))
if (data_directory / "data").is_dir():
    data_directory /= "data"
input_path = Path(sys.argv[1]) if sys.argv[1:] else data_directory / "femto/snapshots.npz"
if not input_path.is_file():
    sys.exit(f"{input_path} does not exist. Give the path of snapshots.npz, or set SHAKETABLE_DATA.")
with np.load(input_path) as archive:
    arrays = {name: archive[name] for name in ("x", "bearing", "remaining_fraction")}
is_training = np.isin(arrays["bearing"], TRAINING_BEARINGS)
np.savez(Path(__file__).with_name("femto.npz"), **arrays, split=np.where(is_training, "train", "test"))

torch.manual_seed(0)
model = LifeModel()
bands = model.compute_bands(torch.from_numpy(arrays["x"][is_training]))
remaining = torch.from_numpy(arrays["remaining_fraction"][is_training])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5)
for _ in range(1000):
    loss = torch.nn.functional.mse_loss(model.network(bands)[:, 0], remaining)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
save_file(model.state_dict(), Path(__file__).with_name("weights.safetensors"))
print(f"Trained on {is_training.sum()} of {len(is_training)} snapshots, to an RMSE of {loss.item() ** 0.5:.3f}.")
