"""What a calibration holds: its fits and thresholds, how they apply to an estimate or an export, and its file."""
