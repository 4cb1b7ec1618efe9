"""From a model and its settings to statistics: live, or as one exported model."""
