"""Where examples come from: recordings, real or simulated, cut into parts and then into windows."""
