"""Kim et al. (2024): the spectrogram-aware ensemble method, against transferred PGD."""
