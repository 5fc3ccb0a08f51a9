"""The quantization methods, which choose each weight's codes and scales from calibration text."""
