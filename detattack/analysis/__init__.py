"""From stored predictions to figures. Nothing here loads a model."""
